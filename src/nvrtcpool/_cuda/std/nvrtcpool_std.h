// This folder stands in for the standard headers, which NVRTC lacks. Each file leads to its twin in libcu++.
#pragma once
namespace cuda { namespace std {} }
namespace std { using namespace ::cuda::std; }
