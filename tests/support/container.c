/* Preloaded, this refuses new namespaces, as Docker's default seccomp profile does. */
#include <errno.h>

int unshare(int flags) { errno = EPERM; return -1; }
