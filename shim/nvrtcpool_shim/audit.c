/* The dynamic linker tells an auditor of each library after mapping it, and before anything binds to its symbols.
 *
 * We then change a few entries in libnvrtc's own table of symbols. So every way of reaching a function leads to us, be
 * it dlsym, a lazy call or an eager one, and the library keeps its path, its version and all that we do not serve.
 */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim.h"

#define EXPORT __attribute__((visibility("default")))

Library libraries[MAX_LIBRARIES];
const char *server;

/* Whether the linker has made these addresses absolute depends on the C library and the processor. */
static void *dynamic_entry(const struct link_map *map, ElfW(Sxword) tag) {
  for (const ElfW(Dyn) *entry = map->l_ld; entry && entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) return (char *)entry->d_un.d_ptr + (entry->d_un.d_ptr < map->l_addr ? map->l_addr : 0);
  return NULL;
}

static int protection_at(const struct link_map *map, const void *address) {
  const ElfW(Ehdr) *header = (void *)map->l_addr;
  const ElfW(Phdr) *segment = (void *)(map->l_addr + header->e_phoff);
  for (int left = header->e_phnum; left--; segment++)
    if (segment->p_type == PT_LOAD && (ElfW(Addr))address - map->l_addr - segment->p_vaddr < segment->p_memsz)
      return PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
  return PROT_READ;
}

static bool redirect(const struct link_map *map, Library *library) {
  ElfW(Sym) *symbols = dynamic_entry(map, DT_SYMTAB);
  const char *names = dynamic_entry(map, DT_STRTAB);
  const ElfW(Word) *hash = dynamic_entry(map, DT_HASH); /* its second word counts the symbols */
  if (!symbols || !names || !hash) return false;

  char *page = (char *)((ElfW(Addr))symbols & -(ElfW(Addr))getpagesize());
  size_t size = (char *)(symbols + hash[1]) - page;
  if (mprotect(page, size, PROT_READ | PROT_WRITE)) return false;
  for (ElfW(Sym) *symbol = symbols; symbol < symbols + hash[1]; symbol++)
    for (Function function = 0; function < FUNCTIONS; function++)
      if (symbol->st_shndx != SHN_UNDEF && !strcmp(names + symbol->st_name, function_names[function])) {
        library->real[function] = (void *)(map->l_addr + symbol->st_value);
        if (stand_in(function, library)) symbol->st_value = (ElfW(Addr))stand_in(function, library) - map->l_addr;
      }
  mprotect(page, size, protection_at(map, symbols));
  return true;
}

static bool is_nvrtc(const char *path) {
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  return !strncmp(name, "libnvrtc", strlen("libnvrtc")) && !strstr(name, "builtins");
}

EXPORT unsigned la_version(unsigned version) {
  const char *socket = getenv("NVRTCPOOL_SERVER");
  server = socket && *socket ? strdup(socket) : NULL;
  return version < LAV_CURRENT ? version : LAV_CURRENT;
}

/* The linker holds its lock during this call and the next. */
EXPORT unsigned la_objopen(struct link_map *map, Lmid_t space, uintptr_t *cookie) {
  (void)space;
  *cookie = 0;
  if (!server || !is_nvrtc(map->l_name)) return 0;
  Library *library = libraries;
  while (library < libraries + MAX_LIBRARIES && library->path) library++;
  if (library < libraries + MAX_LIBRARIES && (library->path = realpath(map->l_name, NULL)) && redirect(map, library))
    *cookie = (uintptr_t)library;
  else
    fprintf(stderr, "nvrtcpool: cannot stand in for %s, so it compiles in this process\n", map->l_name);
  return 0;
}

EXPORT unsigned la_objclose(uintptr_t *cookie) {
  for (Library *library = libraries; library < libraries + MAX_LIBRARIES; library++)
    if (*cookie == (uintptr_t)library) library->path = NULL; /* not freed: at exit, a thread may still be using it */
  return 0;
}
