/* Four threads make and compile programs while the main thread forks. It prints what must not vary. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int nvrtcCreateProgram(void **, const char *, const char *, int, void *, void *), nvrtcDestroyProgram(void **);
int nvrtcCompileProgram(void *, int, const char **), nvrtcGetCUBINSize(void *, size_t *);

static int rounds;

static size_t use(int padding, int compiles) {
  const char *flag = "-arch=sm_90";
  char source[20000];
  void *program;
  size_t size = 0;
  memset(source, ' ', padding);
  strcpy(source + padding, "__global__ void k() {}");
  if (nvrtcCreateProgram(&program, source, "k.cu", 0, 0, 0) || (compiles && nvrtcCompileProgram(program, 1, &flag))) abort();
  nvrtcGetCUBINSize(program, &size);
  nvrtcDestroyProgram(&program);
  return size;
}

static void *work(void *total) {
  for (int round = 0; round < rounds; round++) *(size_t *)total += use(round % 4 * 4000, round % 1000 == 0);
  return NULL;
}

/* The arguments are the rounds for each thread, and the number of forks. With a third, it compiles that source. */
int main(int count, char **arguments) {
  pthread_t threads[4];
  size_t totals[4] = {0};
  int failed = 0, status;
  rounds = atoi(arguments[1]);
  use(0, 1);
  for (int index = 0; index < 4; index++) pthread_create(threads + index, NULL, work, totals + index);
  for (int left = atoi(arguments[2]); left--; failed += status != 0) {
    if (!fork()) alarm(60), _exit(left % 50 ? use(0, 0) : !use(0, 1));
    wait(&status);
  }
  for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL), printf("%zu ", totals[index]);
  printf("bytes, %d children failed\n", failed);
  if (count > 3) {
    const char *flag = "-arch=sm_90";
    void *program;
    nvrtcCreateProgram(&program, arguments[3], "k.cu", 0, 0, 0);
    printf("status %d\n", nvrtcCompileProgram(program, 1, &flag));
    nvrtcDestroyProgram(&program);
  }
}
