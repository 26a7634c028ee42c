// This folder stands in for the standard headers, which NVRTC lacks. Most files lead to their twins in libcu++.
#pragma once
namespace cuda { namespace std {} }
namespace std { using namespace ::cuda::std; }
