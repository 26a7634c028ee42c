/* What a compile depends on in this process, beside the program's texts, as the fields of a request. */
#include "shim.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* With the inode, the server can tell if that path leads it to another file. */
static bool add_file(Buffer *fields, const char *name, const char *path) {
  struct stat status;
  char inode_name[32], inode[32];
  if (!path || syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0)) return false;
  snprintf(inode_name, sizeof inode_name, "%s_inode", name);
  snprintf(inode, sizeof inode, "%llu", (unsigned long long)status.st_ino);
  add_field(fields, name, path);
  add_field(fields, inode_name, inode);
  return true;
}

/* By this the server can tell whether every path leads it to the same file: our mounts, and our root folder. */
static void add_view(Buffer *fields) {
  struct stat mounts = {0}, root = {0};
  char view[64];
  syscall(SYS_newfstatat, AT_FDCWD, "/proc/thread-self/ns/mnt", &mounts, 0);
  syscall(SYS_newfstatat, AT_FDCWD, "/", &root, 0);
  snprintf(view, sizeof view, "%llu %llu %llu", (unsigned long long)mounts.st_ino, (unsigned long long)root.st_dev,
           (unsigned long long)root.st_ino);
  add_field(fields, "view", view);
}

static void add_variables(Buffer *fields, const char *const *names) {
  for (const char *value; *names; names++)
    if ((value = getenv(*names))) {
      add_field(fields, "variable_name", *names);
      add_field(fields, "variable", value);
    }
}

/* Our own variables, and those that NVRTC reads as it is loaded. */
static const char *const variables_at_load[] = {
    "NVRTCPOOL_OPTIMIZATION", "NVRTCPOOL_LINEINFO", "NVRTCPOOL_SANITIZE", "NVRTCPOOL_KEEP_SOURCES", "NVRTCPOOL_LOG",
    "NV_NVVM_VERSION", "LLVM_OVERRIDE_PRODUCER", NULL};
/* Those that it reads in each compile. */
static const char *const variables_at_compile[] = {
    "NVVM_IR_VER_CHK", "FINALIZER_USE_LEGACY_ELF_BUILDER", "NVRTC_APPEND_FLAGS", "NVRTCWIZ", "PWD", "TZ", NULL};

bool describe_library(Library *library, const char *path) {
  add_variables(&library->fields, variables_at_load);
  char *real_path = realpath(path, NULL);
  bool found = add_file(&library->fields, "library", real_path);
  free(real_path);
  return found;
}

/* Only NVRTC knows where it would look for its builtins. It loads them before it refuses this macro, in about 5 ms. */
static void load_builtins(const Library *library, bool has_own_cache) {
  const char *flags[] = {"-D=", "--no-cache"}; /* its cache would start the driver */
  Handle handle;
  if (((Create *)library->real[CreateProgram])(&handle, "", NULL, 0, NULL, NULL)) return;
  ((Compile *)library->real[CompileProgram])(handle, 1 + has_own_cache, flags);
  ((int (*)(Handle *))library->real[DestroyProgram])(&handle);
}

/* For the caller to free. If it is null, the server uses the builtins that lie beside the library. */
static char *find_builtins(const Library *library, bool may_load) {
  int major = 0, minor = 0;
  char soname[64];
  ((int (*)(int *, int *))library->real[Version])(&major, &minor);
  snprintf(soname, sizeof soname, "libnvrtc-builtins.so.%d.%d", major, minor);
  char *path = path_of_loaded(soname);
  if (path || !may_load) return path;
  load_builtins(library, major * 100 + minor >= 1209);
  return path_of_loaded(soname);
}

/* Threads may race here, and each find the same file. */
static void add_builtins(Buffer *request, Library *library) {
  Buffer *found = library->builtins ? NULL : calloc(1, sizeof *found), *none = NULL;
  if (found) {
    char *path = find_builtins(library, !library->has_looked_for_builtins);
    if (!add_file(found, "builtins", path) || !atomic_compare_exchange_strong(&library->builtins, &none, found)) {
      free(found->data);
      free(found);
    }
    free(path);
    library->has_looked_for_builtins = true;
  }
  if (library->builtins) add_fields(request, library->builtins);
}

static bool names_own_file(const Buffer *fields) {
  for (Field field = {0}; next_field(fields, &field);)
    if (strcmp(field.name, "name") && (strstr(field.value, "/proc/self/") || strstr(field.value, "/dev/fd/")))
      return true;
  return false;
}

const char *describe_compile(Buffer *request, Library *library, const Buffer *texts, int count,
                             const char *const *flags) {
  for (int index = 0; index < count; index++) {
    if (strstr(flags[index], "-create-pch") || strstr(flags[index], "-use-pch"))
      return "a precompiled header works only in the process that made it";
    add_field(request, "flag", flags[index]);
  }
  if (names_own_file(request) || names_own_file(texts)) return "it names a file that only this process can open";
  char directory[PATH_MAX];
  if (!add_file(request, "directory", getcwd(directory, sizeof directory)))
    return "its working directory has been deleted, or cannot be reached by its path";
  add_field(request, "type", "compile");
  add_field(request, "id", "1");
  add_field(request, "verbatim", "1");
  add_view(request);
  add_variables(request, variables_at_compile);
  add_fields(request, &library->fields);
  add_builtins(request, library);
  return NULL;
}
