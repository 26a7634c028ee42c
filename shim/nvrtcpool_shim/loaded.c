/* Reads the ELF tables of the libraries that this process has loaded.
 *
 * hook.c calls `soname_in` while any program starts, so that function and those it calls must not call libc.
 */
#include "shim.h"

#include <stdlib.h>
#include <string.h>

const ElfW(Phdr) *segment_of(const Object *object, ElfW(Word) type, const void *address) {
  const ElfW(Phdr) *end = object->dlpi_phdr + object->dlpi_phnum;
  for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < end; segment++)
    if (segment->p_type == type &&
        (!address || (ElfW(Addr))address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz))
      return segment;
  return NULL;
}

Dynamic dynamic_of(const Object *object) {
  const ElfW(Phdr) *segment = segment_of(object, PT_DYNAMIC, NULL);
  return (Dynamic){object->dlpi_addr, segment ? (void *)(object->dlpi_addr + segment->p_vaddr) : NULL};
}

ElfW(Xword) value_in(Dynamic dynamic, ElfW(Sxword) tag) {
  for (const ElfW(Dyn) *entry = dynamic.entries; entry && entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag) return entry->d_un.d_val;
  return 0;
}

/* Whether the linker has made these addresses absolute depends on the C library and the processor. */
void *table_in(Dynamic dynamic, ElfW(Sxword) tag) {
  ElfW(Addr) address = value_in(dynamic, tag);
  return (void *)(address && address < dynamic.base ? dynamic.base + address : address);
}

const char *soname_in(Dynamic dynamic) {
  const char *names = table_in(dynamic, DT_STRTAB);
  return names ? names + value_in(dynamic, DT_SONAME) : "";
}

static int match_soname(Object *object, size_t size, void *context) {
  const char **wanted = context;
  (void)size;
  if (strcmp(soname_in(dynamic_of(object)), *wanted)) return 0;
  *wanted = realpath(object->dlpi_name, NULL);
  return 1;
}

char *path_of_loaded(const char *soname) { return dl_iterate_phdr(match_soname, &soname) ? (char *)soname : NULL; }
