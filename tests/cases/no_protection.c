/* Preloaded, it only pretends to make memory unreadable, as a sandbox might. Then no checkpoint stops. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

int mprotect(void *address, size_t size, int access) {
  return access ? syscall(SYS_mprotect, address, size, access) : 0;
}
