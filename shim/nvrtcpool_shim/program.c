/* NVRTC's functions. Each program is a real one too, so the library checks all arguments, and gives the statuses for
 * whatever comes before a compile. We keep a copy of what it is told, and the server's reply to each compile.
 */
#include "shim.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, INVALID_OPTION = 5, COMPILATION = 6, NAMES_TOO_LATE = 8, NO_SUCH_NAME = 10, STOPPED = 16, STATUSES = 64 };
typedef int Callback(void *, void *);

/* A compile that the library has not seen. */
typedef struct Served {
  struct Served *earlier;
  Buffer request, reply;
  int status;
} Served;

typedef struct Program {
  struct Program *next;
  Handle handle;
  Library *library;
  Buffer texts;    /* the fields of its source, headers and name expressions */
  Served *served;  /* the latest */
  bool in_process; /* the library has its latest compile, and gets all later ones */
  Callback *callback;
  void *payload;
} Program;

#define BUCKETS 256
static Program *programs[BUCKETS]; /* one store adds or removes a program, so a fork finds the lists whole */
static pthread_mutex_t programs_lock = PTHREAD_MUTEX_INITIALIZER;

void reset_programs_after_fork(void) { programs_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER; }

void warn_once(const char *reason) {
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  struct pollfd errors = {2, 0, 0};
  if (!atomic_flag_test_and_set(&warned) && !poll(&errors, 1, 0)) /* a broken pipe would kill the program */
    dprintf(2, "nvrtcpool: compiling in this process, because %s\n", reason);
}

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

/* In place of the one that had this handle, if any. With a null `program`, it only removes. */
static void replace(Handle handle, Program *program) {
  pthread_mutex_lock(&programs_lock);
  Program **place = place_of(handle), *old = *place, *next = old ? old->next : NULL;
  if (program) program->next = next;
  __atomic_store_n(place, program ? program : next, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&programs_lock);
  if (!old) return;
  for (Served *each = old->served, *earlier; each; each = earlier) {
    earlier = each->earlier;
    free(each->request.data);
    free(each->reply.data);
    free(each);
  }
  free(old->texts.data);
  free(old);
}

#define REAL(function, ...) ((int (*)(Handle, __VA_ARGS__))library->real[function])

static int create(Library *library, Handle *handle, const char *source, const char *name, int count,
                  const char *const *headers, const char *const *names) {
  int status = ((Create *)library->real[CreateProgram])(handle, source, name, count, headers, names);
  if (status || !library->server) return status;
  Program *program = calloc(1, sizeof *program);
  if (program) {
    *program = (Program){.handle = *handle, .library = library};
    add_field(&program->texts, "source", source);
    add_field(&program->texts, "name", name && *name ? name : "default_program");
    for (int index = 0; index < count; index++) {
      add_field(&program->texts, "header_name", names[index]);
      add_field(&program->texts, "header", headers[index]);
    }
  }
  replace(*handle, program);
  return status;
}

static int destroy(Library *library, Handle *handle) {
  if (handle) replace(*handle, NULL);
  return ((int (*)(Handle *))library->real[DestroyProgram])(handle);
}

static int add_name_expression(Library *library, Handle handle, const char *expression) {
  Program *program = find(handle);
  for (const Served *each = program && expression ? program->served : NULL; each; each = each->earlier)
    if (each->status != INVALID_OPTION) return NAMES_TOO_LATE;
  int status = REAL(AddNameExpression, const char *)(handle, expression);
  if (program && !status) add_field(&program->texts, "name_expression", expression);
  return status;
}

static int set_flow_callback(Library *library, Handle handle, Callback *callback, void *payload) {
  Program *program = find(handle);
  int status = REAL(SetFlowCallback, Callback *, void *)(handle, callback, payload);
  if (program && !status) program->callback = callback, program->payload = payload;
  return status;
}

static bool is_cancelled(void *context) {
  Program *program = context;
  return program->callback && program->callback(program->payload, NULL);
}

static int status_of(const Library *library, const Buffer *reply) {
  const char *(*name_of)(int) = library->real[GetErrorString];
  Field field;
  if (!find_field(reply, "status", &field)) return SUCCESS;
  for (int status = 1; status < STATUSES; status++)
    if (!strcmp(name_of(status), field.value)) return status;
  return COMPILATION;
}

/* Returns why the compile was not served, or null. */
static const char *ask_server(Program *program, Served *served, int count, const char *const *flags) {
  Field field;
  const char *obstacle = describe_compile(&served->request, program->library, &program->texts, count, flags);
  if (obstacle) return obstacle;
  Buffer request = {0};
  add_fields(&request, &served->request);
  add_fields(&request, &program->texts);
  bool (*cancelled)(void *) = program->callback ? is_cancelled : NULL;
  Exchange result = CANCELLED;
  if (!is_cancelled(program)) result = exchange(program->library->server, &request, &served->reply, cancelled, program);
  free(request.data);
  if (result == UNREACHABLE) return "the server cannot be reached";
  if (result == CANCELLED) served->reply.size = 0;
  if (find_field(&served->reply, "error", &field)) return field.value;
  if (find_field(&served->reply, "printed", &field)) dprintf(2, "%s", field.value);
  served->status = result == CANCELLED ? STOPPED : status_of(program->library, &served->reply);
  return NULL;
}

static bool are_strings(int count, const char *const *flags) {
  for (int index = 0; index < count; index++)
    if (!flags || !flags[index]) return false;
  return count >= 0;
}

static int compile(Library *library, Handle handle, int count, const char *const *flags) {
  Program *program = find(handle);
  Served *served = program && !program->in_process && are_strings(count, flags) ? calloc(1, sizeof *served) : NULL;
  if (served) {
    const char *obstacle = ask_server(program, served, count, flags);
    if (!obstacle) {
      served->earlier = program->served;
      program->served = served;
      return served->status;
    }
    warn_once(obstacle);
    free(served->request.data);
    free(served->reply.data);
    free(served);
  }
  if (program) program->in_process = true;
  return ((Compile *)library->real[CompileProgram])(handle, count, flags);
}

/* A failed compile leaves the names of an earlier one. */
static int get_lowered_name(Library *library, Handle handle, const char *expression, const char **lowered) {
  Program *program = find(handle);
  const Served *served = program && expression && lowered ? program->served : NULL;
  while (served && served->status) served = served->earlier;
  if (!served || program->in_process) {
    int status = REAL(GetLoweredName, const char *, const char **)(handle, expression, lowered);
    if (!served || !status) return status;
  }
  for (Field field = {0}; next_field(&served->reply, &field);)
    if (!strcmp(field.name, "name_expression") && !strcmp(field.value, expression)) {
      next_field(&served->reply, &field);
      *lowered = field.value;
      return SUCCESS;
    }
  *lowered = NULL;
  return NO_SUCH_NAME;
}

/* The server takes --pch as a wish for speed, and grants it in its own way. A program may insist on success. */
static int get_pch_status(Library *library, Handle handle) {
  Program *program = find(handle);
  if (program && program->served && !program->in_process && !program->served->status)
    for (Field field = {0}; next_field(&program->served->request, &field);)
      if (!strcmp(field.name, "flag") && (!strcmp(field.value, "--pch") || !strcmp(field.value, "-pch"))) return SUCCESS;
  return ((int (*)(Handle))library->real[GetPCHCreateStatus])(handle);
}

static bool failed_in_assembler(const Served *served) {
  Field ptx;
  return served->status && find_field(&served->reply, "ptx", &ptx) && ptx.size > 1;
}

/* Whether the output is in a reply, where it is as the library gave it. If not, the library itself has the answer.
 *
 * Each compile replaces the log and the PTX. Any other output stays until a later compile makes that output anew.
 */
static bool find_output(Library *library, Handle handle, Function get_size, const char *name, Field *output) {
  Program *program = find(handle);
  bool lasts = strcmp(name, "log") && strcmp(name, "ptx");
  size_t size = 0;
  if (!program || !program->served) return false;
  if (program->in_process && (!lasts || REAL(get_size, size_t *)(handle, &size) || size)) return false;
  for (const Served *each = program->served; each; each = each->earlier) {
    if (find_field(&each->reply, name, output)) return true;
    if (!lasts || (!strcmp(name, "cubin") && failed_in_assembler(each))) break;
  }
  return false;
}

#define DEFINE_GETTERS(name, field) \
  static int get_##name(Library *library, Handle handle, char *bytes) { \
    Field output; \
    if (!bytes || !find_output(library, handle, Get##name##Size, field, &output)) \
      return REAL(Get##name, char *)(handle, bytes); \
    memcpy(bytes, output.value, output.size); \
    return SUCCESS; \
  } \
  static int get_size_##name(Library *library, Handle handle, size_t *size) { \
    Field output; \
    if (!size || !find_output(library, handle, Get##name##Size, field, &output)) \
      return REAL(Get##name##Size, size_t *)(handle, size); \
    *size = output.size; \
    return SUCCESS; \
  }
OUTPUTS(DEFINE_GETTERS)

void hand_over(Handle handle) {
  Program *program = find(handle);
  Field field = {0};
  if (!program || program->in_process) return;
  if (program->served && find_field(&program->served->reply, "died", &field)) return; /* so would this process */
  warn_once("the program calls a function of NVRTC that nvrtcpool does not know");
  program->in_process = true;
  if (!program->served) return;
  const char **flags = calloc(program->served->request.size, sizeof *flags);
  int count = 0;
  for (field = (Field){0}; flags && next_field(&program->served->request, &field);)
    if (!strcmp(field.name, "flag")) flags[count++] = field.value;
  if (flags) ((Compile *)program->library->real[CompileProgram])(handle, count, flags);
  free(flags);
}

#define OURS(name, field) get_##name, get_size_##name,
void *const our_functions[FUNCTIONS] = {
    create, destroy, add_name_expression, set_flow_callback, compile, get_lowered_name, get_pch_status, OUTPUTS(OURS)};
