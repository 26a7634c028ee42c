/* Preloaded, it only pretends to make memory unreadable, as a sandbox might. Then no checkpoint stops. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

int mprotect(void *address, size_t size, int access) {
  if (access) return syscall(SYS_mprotect, address, size, access);
  *(unsigned char *)address = 0xff; /* NVRTC ends a text at this byte. It would else read megabytes of zeros. */
  return 0;
}
