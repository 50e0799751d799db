/* Stands in for libnvidia-ml.so.1 below the real nvidia-ml-py: two GPUs, as the file $FAKE_NVML describes.
 *
 * The file holds "BUSY MEMORY PID0 PID1". A BUSY of -1 hangs, -2 crashes, and -3 loses the second GPU.
 * What is not defined here reads as a function that the driver lacks.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, NVLINK_KIB = 7 };
struct process { unsigned pid; unsigned long long memory; unsigned instances[2]; };
struct field { unsigned id, scope; long long times[2]; int type, status; unsigned long long value; };
static int busy, memory, pids[2];

int nvmlInitWithFlags(unsigned flags) {
    fscanf(fopen(getenv("FAKE_NVML"), "r"), "%d %d %d %d", &busy, &memory, &pids[0], &pids[1]);
    if (busy == -1) pause();
    if (busy == -2) abort();
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    *device = &pids[index];
    return busy == -3 && index ? GPU_IS_LOST : SUCCESS;
}

int nvmlDeviceGetUtilizationRates(int *device, int *rates) { rates[0] = busy; rates[1] = memory; return SUCCESS; }

int nvmlDeviceGetNvLinkState(int *device, unsigned link, int *active) { *active = link == 0; return SUCCESS; }

int nvmlDeviceGetFieldValues(int *device, int count, struct field *fields) {
    while (count--) fields[count].value = NVLINK_KIB;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(int *device, unsigned *count, struct process *found) {
    *count = *device != 0;
    if (*count && !found) return INSUFFICIENT_SIZE;
    if (*count) found->pid = *device;
    return SUCCESS;
}
