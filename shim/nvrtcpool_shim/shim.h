/* The stand-in for libnvrtc: an auditor of the dynamic linker (LD_AUDIT) that sends compiles to a server.
 *
 *   audit.c    points a few of a loaded libnvrtc's symbols at us
 *   program.c  is those functions
 *   client.c   speaks the protocol of docs/protocol.md
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef struct {
  char *data;
  size_t size, capacity;
  bool failed; /* memory ran out */
} Buffer;

typedef struct {
  const char *name, *value;
  size_t name_size, size;
} Field;

void add_field(Buffer *message, const char *name, const char *text);
/* Steps through a message's fields, from a zeroed `field`. Each value is followed by a NUL. */
bool next_field(const Buffer *message, Field *field);
bool find_field(const Buffer *message, const char *name, Field *field);

typedef enum { ANSWERED, CANCELLED, UNREACHABLE } Exchange;
Exchange exchange(const char *socket, const Buffer *request, Buffer *reply, bool (*cancelled)(void *), void *context);

/* The functions that we stand in for. All others, and these until a compile has been served, are the library's. */
#define OUTPUTS(X) X(CUBIN, "cubin") X(PTX, "ptx") X(LTOIR, "ltoir") X(NVVM, "ltoir") X(OptiXIR, "optixir") \
  X(TileIR, "tileir") X(ProgramLog, "log")
#define GETTERS(name, field) Get##name, Get##name##Size,
typedef enum {
  CreateProgram, DestroyProgram, AddNameExpression, SetFlowCallback, CompileProgram, GetLoweredName, GetErrorString,
  OUTPUTS(GETTERS) FUNCTIONS
} Function;

#define MAX_LIBRARIES 4
typedef struct {
  char *path;
  void *real[FUNCTIONS];
} Library;

extern Library libraries[MAX_LIBRARIES];
extern const char *server;
extern const char *const function_names[FUNCTIONS];
/* Null for a function that we only call. */
void *stand_in(Function function, const Library *library);
