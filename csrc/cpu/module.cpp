#include "../binding.h"
NB_MODULE(ROWSEED_MODULE, m) { m.def("runnable_variants", [] { return "portable"; }); }
