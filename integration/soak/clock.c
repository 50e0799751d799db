/* Moves the guard's wall clock by the seconds in the file SOAK_CLOCK. libfaketime 0.9.10 breaks time.sleep. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && getenv("SOAK_CLOCK") && !getenv("GUARDED_RUN_TAG")) {
        char text[32] = "";
        int file = open(getenv("SOAK_CLOCK"), O_RDONLY | O_CLOEXEC);
        if (file >= 0) {
            if (read(file, text, sizeof text - 1) > 0) now->tv_sec += atol(text);
            close(file);
        }
    }
    return result;
}
