/* How we learn that a libnvrtc has been loaded, and get between it and its callers.
 *
 * The start-up code that glibc links into every library calls `__gmon_start__`, a hook for profilers, if anyone defines
 * it. We do, and export nothing else. So no call of a program that never loads NVRTC passes through us. The dynamic
 * linker's own interface for this, LD_AUDIT, is not safe: it breaks programs with large thread-local data, and on older
 * glibcs it slows or corrupts every lazily bound call.
 *
 * When libnvrtc calls the hook, it has been relocated, and no code that depends on it has run. We change its table of
 * symbols, which serves `dlsym` and all later bindings, and then the addresses that have been bound already.
 */
#include "shim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#pragma weak _r_debug /* a program that is linked with musl must still start */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

typedef struct {
  size_t count;
  ElfW(Addr) *before, *after; /* each symbol's address, or 0 if it stays */
  bool failed;
} Redirection;

#define SERVER "NVRTCPOOL_SERVER"
#define UNLOADED "NVRTCPOOL_UNLOADED" /* an empty folder. We remove it, to tell `run` that a libnvrtc has been loaded */

typedef char ShortPath[sizeof((struct sockaddr_un){0}).sun_path];
static ShortPath initial_server, initial_unloaded;

static bool overwrite(const Object *object, ElfW(Addr) *place, ElfW(Addr) value) {
  char *page = (char *)((ElfW(Addr))place & -(ElfW(Addr))getpagesize());
  ElfW(Word) flags = segment_of(object, PT_LOAD, place)->p_flags;
  /* After relocation, the linker protects each page whose end lies in the RELRO segment. */
  bool writable = flags & PF_W && !segment_of(object, PT_GNU_RELRO, page + getpagesize() - 1);
  if (!writable && mprotect(page, getpagesize(), PROT_READ | PROT_WRITE)) return false;
  *place = value;
  return writable || !mprotect(page, getpagesize(), PROT_READ | (flags & PF_X ? PROT_EXEC : 0));
}

static void rebind(const Object *object, Redirection *change, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag) {
  Dynamic dynamic = dynamic_of(object);
  const ElfW(Sym) *symbols = table_in(dynamic, DT_SYMTAB);
  const char *names = table_in(dynamic, DT_STRTAB);
  const ElfW(Rela) *table = table_in(dynamic, table_tag);
  const ElfW(Rela) *end = table + value_in(dynamic, size_tag) / sizeof *table;
  /* The relative ones come first. They name no symbol, and a large library has megabytes of them. */
  for (table += table_tag == DT_RELA ? value_in(dynamic, DT_RELACOUNT) : 0; table < end; table++) {
    const ElfW(Sym) *symbol = symbols + ELF64_R_SYM(table->r_info);
    ElfW(Addr) *place = (void *)(object->dlpi_addr + table->r_offset);
    if (symbol->st_shndx == SHN_UNDEF && is_nvrtc_function(names + symbol->st_name))
      for (size_t index = 0; index < change->count; index++)
        if (change->before[index] && *place == change->before[index])
          change->failed |= !overwrite(object, place, change->after[index]);
  }
}

static int rebind_object(Object *object, size_t size, void *change) {
  (void)size;
  rebind(object, change, DT_RELA, DT_RELASZ);
  rebind(object, change, DT_JMPREL, DT_PLTRELSZ);
  return 0;
}

/* Only the hash tables tell. In GNU's, the last chain ends with the last symbol. */
static size_t count_symbols(Dynamic dynamic) {
  const ElfW(Word) *plain = table_in(dynamic, DT_HASH), *gnu = table_in(dynamic, DT_GNU_HASH);
  if (plain || !gnu) return plain ? plain[1] : 0;
  const ElfW(Word) *buckets = (void *)((ElfW(Addr) *)(gnu + 4) + gnu[2]), *chains = buckets + gnu[0];
  size_t last = 0;
  for (const ElfW(Word) *bucket = buckets; bucket < chains; bucket++) last = *bucket > last ? *bucket : last;
  while (last && !(chains[last - gnu[1]] & 1)) last++;
  return last + 1;
}

/* A library that only has a name like NVRTC's is left as it is, and gives up its place. */
static bool redirect(const Object *object, Library *library) {
  Dynamic dynamic = dynamic_of(object);
  const char *names = table_in(dynamic, DT_STRTAB);
  ElfW(Sym) *symbols = table_in(dynamic, DT_SYMTAB);
  size_t count = count_symbols(dynamic);
  ElfW(Addr) *addresses = calloc(2 * count, sizeof *addresses);
  if (!addresses) return false;
  Redirection change = {.count = count, .before = addresses, .after = addresses + count};
  for (size_t index = 0; index < count; index++)
    if (symbols[index].st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbols[index].st_info) == STT_FUNC) {
      void *real = (void *)(object->dlpi_addr + symbols[index].st_value);
      void *ours = stand_in(library, names + symbols[index].st_name, real);
      change.failed |= !ours;
      if (ours != real) change.before[index] = (ElfW(Addr))real, change.after[index] = (ElfW(Addr))ours;
    }
  void **real = library->real;
  if (real[CreateProgram] && real[CompileProgram] && real[DestroyProgram] && real[GetErrorString] && real[Version]) {
    for (size_t index = 0; index < count && !change.failed; index++)
      if (change.before[index])
        change.failed = !overwrite(object, &symbols[index].st_value, change.after[index] - object->dlpi_addr);
    if (!change.failed) dl_iterate_phdr(rebind_object, &change);
  } else {
    library->base = 0;
    change.failed = false;
  }
  free(addresses);
  return !change.failed;
}

static bool is_loaded(ElfW(Addr) base) {
  for (const struct link_map *map = _r_debug.r_map; base && map; map = map->l_next)
    if (map->l_addr == base) return true;
  return false;
}

/* The child of a fork has only the forking thread, so whoever held one of our locks is gone. */
static void reset_after_fork(void) {
  reset_programs_after_fork();
  reset_connections_after_fork();
}

static int match_base(Object *object, size_t size, void *context) {
  Object *wanted = context;
  (void)size;
  if (object->dlpi_addr != wanted->dlpi_addr) return 0;
  wanted->dlpi_phdr = object->dlpi_phdr, wanted->dlpi_phnum = object->dlpi_phnum;
  return 1;
}

static void adopt(const struct link_map *map) {
  static bool hears_of_forks;
  const char *server = getenv(SERVER) ? getenv(SERVER) : initial_server;
  Object object = {.dlpi_addr = map->l_addr};
  if (!*server || !dl_iterate_phdr(match_base, &object)) return;
  if (*initial_unloaded) rmdir(initial_unloaded);
  if (!hears_of_forks) hears_of_forks = !__register_atfork(NULL, NULL, reset_after_fork, NULL);
  Library *library = libraries;
  while (library->base != map->l_addr && is_loaded(library->base))
    if (++library == libraries + MAX_LIBRARIES) {
      warn_once("it has more than four NVRTC libraries loaded");
      return;
    }
  *library = (Library){.base = map->l_addr}; /* a few bytes leak if another has been unloaded from here */
  /* Until it has a server, whatever has been redirected just passes its calls on. */
  if (describe_library(library, map->l_name) && redirect(&object, library)) library->server = strdup(server);
  if (!library->server) warn_once("its libnvrtc is no file on disk, or cannot be changed in memory");
}

/* The rest runs in every program. It calls no function of libc, since a sanitizer or an allocator that has replaced
 * the function may not be ready yet.
 */

/* What follows `start` in the text, or null. */
static const char *after(const char *text, const char *start) {
  while (*start && *text == *start) text++, start++;
  return *start ? NULL : text;
}

static bool is_nvrtc(const char *path) {
  const char *name = path;
  for (; *path; path++)
    if (*path == '/') name = path + 1;
  return after(name, "libnvrtc") && !after(name, "libnvrtc-builtins");
}

__attribute__((visibility("default"))) void __gmon_start__(void) {
  ElfW(Addr) caller = (ElfW(Addr))__builtin_return_address(0);
  for (const struct link_map *map = &_r_debug ? _r_debug.r_map : NULL; map; map = map->l_next)
    if (map->l_addr <= caller && caller < (ElfW(Addr))map->l_ld)
      if (is_nvrtc(map->l_name) || is_nvrtc(soname_in((Dynamic){map->l_addr, map->l_ld}))) adopt(map);
}

static void remember(ShortPath path, const char *value) {
  for (size_t index = 0; value && value[index] && index + 1 < sizeof(ShortPath); index++) path[index] = value[index];
}

/* A program may clear its environment before it loads NVRTC. */
__attribute__((constructor)) static void remember_variables(void) {
  for (char **each = environ; each && *each; each++) {
    remember(initial_server, after(*each, SERVER "="));
    remember(initial_unloaded, after(*each, UNLOADED "="));
  }
}
