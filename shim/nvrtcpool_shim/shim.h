/* The stand-in for libnvrtc: a preloaded library (LD_PRELOAD) that sends compiles to a server.
 *
 *   hook.c     notices that a libnvrtc has been loaded, and points its functions at us
 *   entries.c  is the addresses that they then have
 *   program.c  is what we do in their place
 *   request.c  describes a compile to the server
 *   client.c   speaks the protocol of docs/internals/protocol.md
 *   loaded.c   reads the ELF tables of the loaded libraries
 *
 * Each file uses only the files that are listed after it.
 *
 * Every program under `run` loads it, whatever that program's C library. So it has no thread-local data, and it calls
 * only functions that glibc has not versioned anew since 2.17. That rules out `stat`, `strtol`, `dlopen` with its
 * family, and much of pthreads.
 */
#pragma once
#define _GNU_SOURCE
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
  char *data;
  size_t size, capacity;
  bool failed; /* memory ran out */
} Buffer;

typedef struct {
  const char *name, *value;
  size_t name_size, size;
} Field;

/* The functions that we stand in for or call. Each output has two: for its bytes, and for its size. */
#define OUTPUTS(X) X(CUBIN, "cubin") X(PTX, "ptx") X(LTOIR, "ltoir") X(NVVM, "ltoir") X(OptiXIR, "optixir") \
  X(TileIR, "tileir") X(ProgramLog, "log")
#define GETTERS(name, field) Get##name, Get##name##Size,
typedef enum {
  CreateProgram, DestroyProgram, AddNameExpression, SetFlowCallback, CompileProgram, GetLoweredName, GetPCHCreateStatus,
  OUTPUTS(GETTERS) GetErrorString, Version, FUNCTIONS
} Function;

typedef struct {
  void *ours, *real; /* `ours` is null for a function that we do not know */
} Entry;

#define MAX_LIBRARIES 4
#define MAX_ENTRIES 64
typedef struct {
  ElfW(Addr) base; /* 0 until the library is loaded */
  void *real[FUNCTIONS];
  Entry entries[MAX_ENTRIES];
  int entry_count;
  char *server;
  Buffer fields; /* that each of its requests has */
  Buffer *_Atomic builtins; /* further fields, once they are known */
  atomic_bool has_looked_for_builtins;
} Library;

typedef void *Handle;
typedef int Create(Handle *, const char *, const char *, int, const char *const *, const char *const *);
typedef int Compile(Handle, int, const char *const *);

/* entries.c */
extern Library libraries[MAX_LIBRARIES];
bool is_nvrtc_function(const char *name);
/* Notes a function of the library, and returns what to call in its place. Null if there are too many functions. */
void *stand_in(Library *library, const char *name, void *real);

/* program.c */
/* Each takes the library, and then the real function's arguments. Null for a function that we only call. */
extern void *const our_functions[FUNCTIONS];
/* A function that we do not know is about to get this argument. If it is a program, the library must know all of it. */
void hand_over(Handle handle);
void reset_programs_after_fork(void);
void warn_once(const char *reason);

/* request.c */
bool describe_library(Library *library, const char *path);
/* Adds all that a request needs beside the program's `texts`. Returns why the server cannot compile it, or null. */
const char *describe_compile(Buffer *request, Library *library, const Buffer *texts, int count, const char *const *flags);

/* client.c */
void add_field(Buffer *message, const char *name, const char *text);
void add_fields(Buffer *message, const Buffer *fields);
/* Steps through a message's fields, from a zeroed `field`. Each value is followed by a NUL. */
bool next_field(const Buffer *message, Field *field);
bool find_field(const Buffer *message, const char *name, Field *field);

typedef enum { ANSWERED, CANCELLED, UNREACHABLE } Exchange;
Exchange exchange(const char *socket, const Buffer *request, Buffer *reply, bool (*cancelled)(void *), void *context);
void reset_connections_after_fork(void);

/* loaded.c */
typedef struct dl_phdr_info Object;
typedef struct {
  ElfW(Addr) base;
  const ElfW(Dyn) *entries;
} Dynamic; /* an object's dynamic section */
/* The object's segment of this type that holds the address, or null. A null address matches any segment. */
const ElfW(Phdr) *segment_of(const Object *object, ElfW(Word) type, const void *address);
Dynamic dynamic_of(const Object *object);
/* The number, or the address of the table, that the section has under this tag. Zero if it lacks the tag. */
ElfW(Xword) value_in(Dynamic dynamic, ElfW(Sxword) tag);
void *table_in(Dynamic dynamic, ElfW(Sxword) tag);
const char *soname_in(Dynamic dynamic);
/* The real path of the loaded library with this soname, for the caller to free, or null. */
char *path_of_loaded(const char *soname);
