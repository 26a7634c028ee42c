"""The source of the stand-in for libnvrtc, which `nvrtcpool run` builds. Nothing here is public."""
