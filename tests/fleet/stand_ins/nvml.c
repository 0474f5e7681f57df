/* A libnvidia-ml.so.1 for NVIDIA's real Python binding. The file in $TEST_GPUS has a line "BUS STATE" for each card. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15, MISMATCH = 18, UNKNOWN = 999 };
typedef struct { unsigned bus; char state[32]; } Card;
static Card cards[16];
static unsigned count;
#define IS(card, word) (strcmp((card)->state, word) == 0)

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("TEST_GPUS"), "r");
    while (fscanf(file, "%u %31s", &cards[count].bus, cards[count].state) == 2) {
        if (IS(&cards[count], "hangs-the-driver")) pause();
        if (IS(&cards[count++], "mismatch")) return MISMATCH;
    }
    return 0;
}
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) {
    *out = &cards[index];
    return IS(*out, "lost") ? UNKNOWN : IS(*out, "forbidden") ? NO_PERMISSION : 0;
}
int nvmlDeviceGetUUID(Card *card, char *out, unsigned size) { sprintf(out, "GPU-card%u", card->bus); return 0; }
int nvmlDeviceGetName(Card *card, char *out, unsigned size) { strcpy(out, "H100"); return 0; }
int nvmlDeviceGetPciInfo_v3(Card *card, unsigned *out) { out[5] = card->bus; return 0; }
int nvmlDeviceGetTotalEccErrors(Card *card, int is_uncorrected, int is_lifetime, unsigned long long *out) {
    if (IS(card, "hangs")) pause();
    *out = !is_uncorrected || is_lifetime || IS(card, "ecc") ? 2 : 0;
    return IS(card, "falls") ? GPU_IS_LOST : IS(card, "consumer") ? NOT_SUPPORTED : 0;
}
int nvmlDeviceGetRemappedRows(Card *card, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) {
    *a = *b = 1;
    *failed = IS(card, "remap");
    return IS(card, "consumer") ? UNKNOWN : 0;
}
int nvmlDeviceGetMemoryInfo_v2(Card *card, unsigned long long *out) {
    out[4] = (IS(card, "full") || IS(card, "numa") ? 70000ULL : 3ULL) << 20;
    return 0;
}
int nvmlDeviceGetNumaNodeId(Card *card, int *out) { *out = 1; return IS(card, "numa") ? 0 : NOT_SUPPORTED; }
int nvmlDeviceGetComputeRunningProcesses_v3(Card *card, unsigned *size, unsigned *out) {
    *size = IS(card, "busy");
    if (*size && !out) return INSUFFICIENT_SIZE;
    if (*size) out[0] = 4242;
    return 0;
}
