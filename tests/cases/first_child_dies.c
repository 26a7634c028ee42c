/* Preloaded, it kills the first child that a process forks, as the kernel might when memory is short. */
#include <pthread.h>
#include <signal.h>

static int forks;
static void count(void) { forks++; }
static void in_child(void) { if (forks == 1) raise(SIGKILL); }
__attribute__((constructor)) static void begin(void) { pthread_atfork(count, 0, in_child); }
