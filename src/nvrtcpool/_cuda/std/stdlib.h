#pragma once
// NVRTC declares malloc, free and abs by itself.
#include "stddef.h"
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
