// nanobind's own runtime, found through the include path so that the source list holds no absolute path.
#include "nb_combined.cpp"
