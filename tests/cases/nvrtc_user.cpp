// Has never heard of nvrtcpool. It prints all that NVRTC tells it, so that two runs can be compared.
#include <nvrtc.h>

#include <cstdio>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

using Words = std::vector<const char *>;

template <class Size, class Get> static void show(const char *what, nvrtcProgram program, Size size_of, Get get) {
  size_t size = 77;
  int sized = size_of(program, &size);
  std::string data(size + 1, '?');
  int got = get(program, data.data());
  printf("  %s: %d %d, %zu bytes, %zx; null: %d %d %d\n", what, sized, got, size, std::hash<std::string>()(data),
         size_of(program, nullptr), size_of(nullptr, &size), size ? get(program, nullptr) : 0);
  if (!strcmp(what, "log")) puts(data.c_str());
}

static void show_all(nvrtcProgram program, const Words &names) {
  show("cubin", program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
  show("ptx", program, nvrtcGetPTXSize, nvrtcGetPTX);
  show("ltoir", program, nvrtcGetLTOIRSize, nvrtcGetLTOIR);
  show("optixir", program, nvrtcGetOptiXIRSize, nvrtcGetOptiXIR);
  show("log", program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  Words lowered;
  for (const char *name : names) printf("  %s: %d\n", name, nvrtcGetLoweredName(program, name, &lowered.emplace_back("none")));
  const char *other = "none";
  int status = nvrtcGetLoweredName(program, "other", &other);
  printf("  unknown: %d %d\n", status, !other);
  for (const char *each : lowered) puts(each ? each : "null");  // which all must still be there
}

static void compile(const char *source, const char *name, Words flags, Words names = {}) {
  nvrtcProgram program;
  Words headers = {"#define A 1", ""}, header_names = {"a.h", "b.h"};
  printf("%s: created %d\n", source, nvrtcCreateProgram(&program, source, name, 2, headers.data(), header_names.data()));
  for (const char *each : names) nvrtcAddNameExpression(program, each);
  show_all(program, names);
  printf("  compiled: %d\n", nvrtcCompileProgram(program, flags.size(), flags.data()));
  show_all(program, names);
  printf("  too late: %d\n", nvrtcAddNameExpression(program, "late"));
  int destroyed = nvrtcDestroyProgram(&program);
  printf("  destroyed: %d %d\n", destroyed, !program);
}

// One program, compiled again and again.
static void recompile(std::vector<Words> rounds) {
  const char *source = "#ifdef BAD\n#error\n#endif\n#ifdef ASM\n__global__ void bad() { asm(\"nonsense;\"); }\n#endif\n"
                       "__global__ void fixed() {}\ntemplate <int N> __global__ void k(int *o) { int idle; *o = N; }";
  nvrtcProgram program;
  nvrtcCreateProgram(&program, source, "k.cu", 0, nullptr, nullptr);
  nvrtcAddNameExpression(program, "k<V>");
  for (Words &flags : rounds) {
    printf("  compiled again: %d\n", nvrtcCompileProgram(program, flags.size(), flags.data()));
    show_all(program, {"k<V>"});
  }
  nvrtcDestroyProgram(&program);
}

static size_t cubin_of(int number) {
  nvrtcProgram program;
  size_t size;
  const char *flag = "-arch=sm_90";
  std::string source = "__global__ void k(int *o) { *o = " + std::to_string(number) + "; }";
  nvrtcCreateProgram(&program, source.c_str(), "k.cu", 0, nullptr, nullptr);
  nvrtcCompileProgram(program, 1, &flag);
  nvrtcGetCUBINSize(program, &size);
  std::string cubin(size, 0);
  nvrtcGetCUBIN(program, cubin.data());
  nvrtcDestroyProgram(&program);
  return std::hash<std::string>()(cubin);
}

int main(int count, char **arguments) {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  if (count > 1) {
    for (int index = 1; index < count; index++) compile(arguments[index], "k.cu", {"-arch=sm_90"});
    return 7;
  }
  const char *kernel = "#include <a.h>\n__global__ void fixed() {}\n"  // without it, NVRTC 12.1 puts its pid into names
                       "template <int N> __global__ void k(int *o) { int idle; *o = N + A; } // caf\xe9";
  compile(kernel, "k.cu", {"-arch=sm_90"}, {"k<2>", "k<1>", "k<2>"});
  compile(kernel, nullptr, {}, {"k<1>"});
  compile(kernel, "", {"-arch", "compute_80", "-dlto"}, {"k<1>"});
  compile(kernel, "k.cu", {"-arch=sm_90"}, {"missing<1>"});
  compile("__global__ void k() {}", "k.cu", {"-arch=sm_90"});
  compile("#include <cuda_fp16.h>\n", "k.cu", {"-arch=sm_90"});
  compile("\xef\xbb\xbfint a;\r\n", "k.cu", {"-arch=sm_90"});
  compile("__global__ void k() { asm(\"nonsense;\"); }", "k.cu", {"-arch=sm_90"});
  compile("", "k.cu", {"--no-such-flag"});
  recompile({{"-arch=sm_90", "-DV=1"}, {"-arch=compute_80", "-dlto", "-DV=2"}, {"-DBAD"}, {"--no-such-flag"},
             {"-arch=sm_90", "-DV=2", "-DASM"}, {"-arch=compute_80", "-DV=3"}, {"-arch=sm_80", "-DV=4"}});
  printf("%d %d %d\n", nvrtcCompileProgram(nullptr, 0, nullptr), nvrtcDestroyProgram(nullptr),
         nvrtcCreateProgram(nullptr, "", "", 0, nullptr, nullptr));

  std::vector<size_t> cubins(8);
  std::vector<std::thread> threads;
  for (int number = 0; number < 8; number++) threads.emplace_back([&, number] { cubins[number] = cubin_of(number); });
  for (auto &thread : threads) thread.join();
  for (size_t cubin : cubins) printf("%zx\n", cubin);
}
