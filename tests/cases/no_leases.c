/* Preloaded, it refuses file leases as a kernel without them does. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int fcntl64(int descriptor, int command, long argument) {
  if (command != 1024 /* F_SETLEASE */) return syscall(SYS_fcntl, descriptor, command, argument);
  errno = EINVAL;
  return -1;
}
int fcntl(int descriptor, int command, long argument) { return fcntl64(descriptor, command, argument); }
