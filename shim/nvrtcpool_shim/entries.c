/* The addresses that stand in for a library's functions. Each knows its library, which the arguments do not tell. */
#include "shim.h"

#include <string.h>

Library libraries[MAX_LIBRARIES];

/* An unknown function's arguments are unknown too, so we pass on each register and stack slot that could hold one. */
typedef uintptr_t Word;
typedef int Ours(Library *, Word, Word, Word, Word, Word, Word);
#define PARAMETERS \
  Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, double w, double x, double y, double z
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, w, x, y, z

static __attribute__((noinline)) Word enter(PARAMETERS, int number) {
  Library *library = &libraries[number / MAX_ENTRIES];
  const Entry *entry = &library->entries[number % MAX_ENTRIES];
  if (entry->ours) return ((Ours *)entry->ours)(library, a, b, c, d, e, f);
  hand_over((Handle)a); /* NVRTC's functions take their program first */
  return ((Word (*)(PARAMETERS))entry->real)(ARGUMENTS);
}

/* The numbers are octal, from 0000 to 0377. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
  EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define EACH_NUMBER(X) SIXTY_FOUR(X, 00) SIXTY_FOUR(X, 01) SIXTY_FOUR(X, 02) SIXTY_FOUR(X, 03)
#define DEFINE(number) static Word enter_##number(PARAMETERS) { return enter(ARGUMENTS, number); }
#define ADDRESS(number) enter_##number,
EACH_NUMBER(DEFINE)
static void *const addresses[MAX_LIBRARIES * MAX_ENTRIES] = {EACH_NUMBER(ADDRESS)};

#define NAMES(name, field) "nvrtcGet" #name, "nvrtcGet" #name "Size",
static const char *const names[] = {
    /* In the order of `Function`. */
    "nvrtcCreateProgram", "nvrtcDestroyProgram", "nvrtcAddNameExpression", "nvrtcSetFlowCallback", "nvrtcCompileProgram",
    "nvrtcGetLoweredName", "nvrtcGetPCHCreateStatus", OUTPUTS(NAMES) "nvrtcGetErrorString", "nvrtcVersion",
    /* What these give does not depend on a compile that the server would take. */
    "nvrtcGetNumSupportedArchs", "nvrtcGetSupportedArchs", "nvrtcGetPCHHeapSize", "nvrtcSetPCHHeapSize",
    "nvrtcGetPCHHeapSizeRequired", NULL};

void *stand_in(Library *library, const char *name, void *real) {
  Function function = 0;
  while (names[function] && strcmp(names[function], name)) function++;
  void *ours = function < FUNCTIONS ? our_functions[function] : NULL;
  if (function < FUNCTIONS) library->real[function] = real;
  if (!ours && (names[function] || !is_nvrtc_function(name))) return real;
  if (library->entry_count == MAX_ENTRIES) return NULL;
  library->entries[library->entry_count] = (Entry){ours, real};
  return addresses[(library - libraries) * MAX_ENTRIES + library->entry_count++];
}

bool is_nvrtc_function(const char *name) { return !strncmp(name + strspn(name, "_"), "nvrtc", strlen("nvrtc")); }
