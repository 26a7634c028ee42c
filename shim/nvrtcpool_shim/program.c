/* NVRTC's functions. Each program is a real one too, so the library checks all arguments, and gives the statuses for
 * whatever comes before a compile. We keep a copy of what it is told, and after a compile the server's reply.
 */
#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

enum { SUCCESS, INVALID_OPTION = 5, COMPILATION = 6, NAMES_TOO_LATE = 8, NO_SUCH_NAME = 10, STOPPED = 16, STATUSES = 64 };
typedef void *Handle;
typedef int Callback(void *, void *);

typedef struct Program {
  struct Program *next;
  Handle handle;
  Library library;
  Buffer fields; /* of a request, all but the flags */
  Buffer reply;
  bool served;
  int status; /* of the compile that was served */
  Callback *callback;
  void *payload;
} Program;

#define BUCKETS 256
static Program *programs[BUCKETS];
static pthread_mutex_t programs_lock = PTHREAD_MUTEX_INITIALIZER;

/* The caller holds the lock. */
static Program **place_of(Handle handle) {
  Program **place = &programs[(size_t)handle / 16 % BUCKETS];
  while (*place && (*place)->handle != handle) place = &(*place)->next;
  return place;
}

static Program *find(Handle handle) {
  pthread_mutex_lock(&programs_lock);
  Program *program = *place_of(handle);
  pthread_mutex_unlock(&programs_lock);
  return program;
}

/* For a handle that is none of ours, such as null, any library has the right complaint. */
static void *real(const Program *program, Function function) {
  if (program && program->library.real[function]) return program->library.real[function];
  for (const Library *library = libraries; library < libraries + MAX_LIBRARIES; library++)
    if (library->path && library->real[function]) return library->real[function];
  abort();
}
#define REAL(program, function, ours) ((__typeof__(&ours))real(program, function))

typedef int Create(Handle *, const char *, const char *, int, const char *const *, const char *const *);

static int create_in(const Library *library, Handle *handle, const char *source, const char *name, int count,
                     const char *const *headers, const char *const *names) {
  int status = ((Create *)library->real[CreateProgram])(handle, source, name, count, headers, names);
  Program *program = status || !library->path ? NULL : calloc(1, sizeof *program);
  if (!program) return status;
  *program = (Program){.handle = *handle, .library = *library};
  add_field(&program->fields, "type", "compile");
  add_field(&program->fields, "id", "1");
  add_field(&program->fields, "verbatim", "1");
  add_field(&program->fields, "library", library->path);
  add_field(&program->fields, "source", source);
  add_field(&program->fields, "name", name && *name ? name : "default_program");
  for (int index = 0; index < count; index++) {
    add_field(&program->fields, "header_name", names[index]);
    add_field(&program->fields, "header", headers[index]);
  }
  pthread_mutex_lock(&programs_lock);
  *place_of(*handle) = program;
  pthread_mutex_unlock(&programs_lock);
  return status;
}

/* Only this function has no program to tell it its library. */
#define CREATE(number) \
  static int create_##number(Handle *handle, const char *source, const char *name, int count, \
                             const char *const *headers, const char *const *names) { \
    return create_in(&libraries[number], handle, source, name, count, headers, names); \
  }
CREATE(0) CREATE(1) CREATE(2) CREATE(3)

static int destroy(Handle *handle) {
  pthread_mutex_lock(&programs_lock);
  Program **place = place_of(handle ? *handle : NULL), *program = *place;
  if (program) *place = program->next;
  pthread_mutex_unlock(&programs_lock);
  int status = REAL(program, DestroyProgram, destroy)(handle);
  if (program) {
    free(program->fields.data);
    free(program->reply.data);
    free(program);
  }
  return status;
}

static int add_name_expression(Handle handle, const char *expression) {
  Program *program = find(handle);
  if (program && program->served && program->status != INVALID_OPTION && expression) return NAMES_TOO_LATE;
  int status = REAL(program, AddNameExpression, add_name_expression)(handle, expression);
  if (program && !status) add_field(&program->fields, "name_expression", expression);
  return status;
}

static int set_flow_callback(Handle handle, Callback *callback, void *payload) {
  Program *program = find(handle);
  int status = REAL(program, SetFlowCallback, set_flow_callback)(handle, callback, payload);
  if (program && !status) program->callback = callback, program->payload = payload;
  return status;
}

static bool is_cancelled(void *context) {
  Program *program = context;
  return program->callback(program->payload, NULL) == 1;
}

/* A precompiled header belongs to the process that made it, and has functions of its own. */
static bool can_serve(int count, const char *const *flags) {
  for (int index = 0; index < count; index++)
    if (!flags || !flags[index] || strstr(flags[index], "-create-pch") || strstr(flags[index], "-use-pch")) return false;
  return count >= 0;
}

static int status_of(const Program *program) {
  const char *(*name_of)(int) = real(program, GetErrorString);
  Field field;
  if (!find_field(&program->reply, "status", &field)) return SUCCESS;
  for (int status = 1; status < STATUSES; status++)
    if (!strcmp(name_of(status), field.value)) return status;
  return COMPILATION;
}

static void warn_once(const char *reason) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (!atomic_flag_test_and_set(&warned)) dprintf(2, "nvrtcpool: compiling in this process, because %s\n", reason);
}

static Exchange ask_server(Program *program, int count, const char *const *flags) {
  char directory[PATH_MAX];
  size_t own_size = program->fields.size;
  add_field(&program->fields, "directory", getcwd(directory, sizeof directory) ? directory : "/");
  for (int index = 0; index < count; index++) add_field(&program->fields, "flag", flags[index]);
  Exchange result = exchange(server, &program->fields, &program->reply, program->callback ? is_cancelled : NULL, program);
  program->fields.size = own_size;
  return result;
}

static int compile(Handle handle, int count, const char *const *flags) {
  Program *program = find(handle);
  if (program) program->served = false;
  if (program && can_serve(count, flags) && !(program->callback && is_cancelled(program))) {
    Field field;
    Exchange result = ask_server(program, count, flags);
    if (result == CANCELLED) return STOPPED;
    if (result == UNREACHABLE) {
      warn_once("the server cannot be reached");
    } else if (find_field(&program->reply, "error", &field)) {
      warn_once(field.value);
    } else {
      if (find_field(&program->reply, "printed", &field)) dprintf(2, "%s", field.value);
      program->served = true;
      return program->status = status_of(program);
    }
  }
  return REAL(program, CompileProgram, compile)(handle, count, flags);
}

static int get_lowered_name(Handle handle, const char *expression, const char **lowered) {
  Program *program = find(handle);
  if (!program || !program->served || program->status || !expression || !lowered)
    return REAL(program, GetLoweredName, get_lowered_name)(handle, expression, lowered);
  for (Field field = {0}; next_field(&program->reply, &field);)
    if (!strcmp(field.name, "name_expression") && !strcmp(field.value, expression) && next_field(&program->reply, &field)) {
      *lowered = field.value;
      return SUCCESS;
    }
  *lowered = NULL;
  return NO_SUCH_NAME;
}

/* The reply holds each output as the library gave it, with any final NUL. */
static int get_size(Handle handle, size_t *size, Function function, const char *name) {
  Program *program = find(handle);
  Field field;
  if (!program || !program->served || !size) return ((int (*)(Handle, size_t *))real(program, function))(handle, size);
  *size = find_field(&program->reply, name, &field) ? field.size : 0;
  return SUCCESS;
}

static int get(Handle handle, char *output, Function function, const char *name) {
  Program *program = find(handle);
  Field field;
  if (!program || !program->served || !output) return ((int (*)(Handle, char *))real(program, function))(handle, output);
  if (find_field(&program->reply, name, &field)) memcpy(output, field.value, field.size);
  return SUCCESS;
}

#define DEFINE(name, field) \
  static int get_##name(Handle handle, char *output) { return get(handle, output, Get##name, field); } \
  static int get_size_##name(Handle handle, size_t *size) { return get_size(handle, size, Get##name##Size, field); }
OUTPUTS(DEFINE)

#define NAMES(name, field) "nvrtcGet" #name, "nvrtcGet" #name "Size",
const char *const function_names[FUNCTIONS] = {
    "nvrtcCreateProgram",  "nvrtcDestroyProgram", "nvrtcAddNameExpression", "nvrtcSetFlowCallback",
    "nvrtcCompileProgram", "nvrtcGetLoweredName", "nvrtcGetErrorString",    OUTPUTS(NAMES)};

#define OURS(name, field) get_##name, get_size_##name,
void *stand_in(Function function, const Library *library) {
  static void *const creators[MAX_LIBRARIES] = {create_0, create_1, create_2, create_3};
  static void *const others[FUNCTIONS] = {
      NULL, destroy, add_name_expression, set_flow_callback, compile, get_lowered_name, NULL, OUTPUTS(OURS)};
  return function == CreateProgram ? creators[library - libraries] : others[function];
}
