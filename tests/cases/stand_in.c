/* Not NVRTC: a library with its interface, whose "source" names a fault to show. It knows no include trace. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *log_text = "", *last_flag = "none";
static char *volatile leaked;

int nvrtcVersion(int *major, int *minor) { *major = 12; *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int *archs) { *archs = 90; return 0; }
const char *nvrtcGetErrorString(int status) {
  return status == 7 ? "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE" : "NVRTC_ERROR_INVALID_OPTION";
}
int nvrtcCreateProgram(void **program, const char *text) { *program = strdup(text); return 0; }
int nvrtcDestroyProgram(void) { return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { *size = strlen(log_text) + 1; return 0; }
int nvrtcGetProgramLog(void *program, char *log) { strcpy(log, log_text); return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 4; return 0; }
int nvrtcGetCUBIN(void *program, char *cubin) { memcpy(cubin, "fake", 4); return 0; }
/* As a later release might have. */
int nvrtcGetLastFlag(void *program, char *flag) { strcpy(flag, last_flag); return 0; }

int nvrtcCompileProgram(const char *source, int count, const char **flags) {
  log_text = "";
  last_flag = strdup(flags[count - 1]);
  if (!strcmp(flags[0], "-Xcudafe")) { log_text = "nvrtc: error: unrecognized option -Xcudafe found"; return 5; }
  if (!strcmp(source, "no builtins")) return 7;
  if (!strcmp(source, "exit")) { printf("to stdout, "); fprintf(stderr, "and to stderr\n"); _Exit(3); }
  if (!strcmp(source, "bad_alloc")) { fprintf(stderr, "  what():  std::bad_alloc\n"); abort(); }
  if (!strcmp(source, "flood")) for (int i = 0; i < 200000; i++) fprintf(stderr, "%999d\n", i);
  if (!strcmp(source, "leak")) memset(leaked = malloc(300 << 20), 1, 300 << 20);
  return 0;
}
