// A stand-in for libnvidia-ml.so.1, with the signatures and layouts of nvml.h.
//
// It has eight GPUs, at 0000:1a:00.0 to 0000:8a:00.0: two to a PCI switch, and four to a CPU.
// NVML_BOARD is read at each call, and holds words that say what else is true:
//   switch   18 NVLinks from each GPU to NVSwitches, of which GPU 7's last is down
//   pairs    4 NVLinks between GPUs 0 and 1, 2 and 3, and so on
//   guest    the far end of an NVLink has no type and no address
//   garbled  and that address is not even text
//   common   no speed for each link, only one for all
//   rateless no speed at all
//   mute     every query about a GPU is unsupported
//   hidden   GPU 0 is outside the container
//   down     the driver is not loaded
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK, UNINITIALIZED, INVALID, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, NO_DRIVER = 9 };

typedef struct {
  char legacy[16];
  unsigned domain, bus, device, id, subsystem;
  char text[32];
} Pci;

typedef struct {
  unsigned id, scope;
  long long timestamp, latency;
  int type, status;
  union {
    double real;
    unsigned number;
  } value;
} Field;

typedef const int* Gpu;
static const int gpus[8] = {0, 1, 2, 3, 4, 5, 6, 7};
int users;

static int has(const char* word) { return strstr(getenv("NVML_BOARD"), word) != NULL; }
static unsigned links(void) { return has("switch") ? 18 : has("pairs") ? 4 : 0; }
static unsigned bus_of(int gpu) { return 0x1a + 0x10 * gpu; }

static int locate(Pci* pci, unsigned domain, unsigned bus, unsigned device) {
  *pci = (Pci){.domain = domain, .bus = bus, .device = device};
  snprintf(pci->text, sizeof pci->text, "%08X:%02X:%02X.0", domain, bus, device);
  return OK;
}

#define READY \
  if (!users) return UNINITIALIZED
#define QUERY \
  READY;      \
  if (has("mute")) return UNSUPPORTED
#define LINK \
  QUERY;     \
  if (link >= links()) return links() ? INVALID : UNSUPPORTED
#define ANSWER(value) \
  *out = (value);     \
  return OK

int nvmlInitWithFlags(unsigned flags) { return has("down") ? NO_DRIVER : (++users, OK); }
int nvmlShutdown(void) {
  READY;
  --users;
  return OK;
}
int nvmlDeviceGetCount_v2(unsigned* out) {
  READY;
  ANSWER(8);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu* out) {
  READY;
  if (index == 0 && has("hidden")) return NO_PERMISSION;
  ANSWER(&gpus[index]);
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* text, Gpu* out) {
  unsigned domain, bus, device, function;
  READY;
  if (sscanf(text, "%x:%x:%x.%x", &domain, &bus, &device, &function) != 4) return INVALID;
  for (int gpu = 0; gpu < 8; ++gpu)
    if (!domain && bus == bus_of(gpu)) return nvmlDeviceGetHandleByIndex_v2(gpu, out);
  return NOT_FOUND;
}

int nvmlDeviceGetName(Gpu gpu, char* out, unsigned size) {
  QUERY;
  snprintf(out, size, "Stand-in H100");
  return OK;
}

int nvmlDeviceGetPciInfo_v3(Gpu gpu, Pci* out) {
  READY;
  return locate(out, 0, bus_of(*gpu), 0);
}
int nvmlDeviceGetMaxPcieLinkGeneration(Gpu gpu, unsigned* out) {
  QUERY;
  ANSWER(5);
}
int nvmlDeviceGetMaxPcieLinkWidth(Gpu gpu, unsigned* out) {
  QUERY;
  ANSWER(*gpu == 3 ? 8 : 16);
}
int nvmlDeviceGetMemoryBusWidth(Gpu gpu, unsigned* out) {
  QUERY;
  ANSWER(5120);
}

int nvmlDeviceGetMaxClockInfo(Gpu gpu, int clock, unsigned* out) {
  QUERY;
  ANSWER(clock == 2 ? 2619 : 1980);
}

int nvmlDeviceGetCudaComputeCapability(Gpu gpu, int* major, int* out) {
  QUERY;
  *major = 9;
  ANSWER(0);
}

int nvmlDeviceGetTopologyCommonAncestor(Gpu a, Gpu b, int* out) {
  QUERY;
  ANSWER(*a / 2 == *b / 2 ? 10 : *a / 4 == *b / 4 ? 40 : 50);
}

int nvmlDeviceGetNvLinkState(Gpu gpu, unsigned link, int* out) {
  LINK;
  ANSWER(*gpu != 7 || link != 17);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Gpu gpu, unsigned link, int* out) {
  LINK;
  if (has("guest")) return UNSUPPORTED;
  ANSWER(has("switch") ? 2 : 0);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Gpu gpu, unsigned link, Pci* out) {
  LINK;
  if (!has("guest")) return locate(out, 0, has("switch") ? 5 + link % 4 : bus_of(*gpu ^ 1), 0);
  locate(out, ~0u, 0xff, 0xff);
  if (has("garbled")) strcpy(out->text, "\xff\xfe");
  return OK;
}

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field* fields) {
  QUERY;
  for (Field* field = fields; field < fields + count; ++field) {
    int speed = field->id == (has("common") ? 90 : 164) && field->scope < links();
    field->type = 1;
    field->status = speed && !has("rateless") ? OK : UNSUPPORTED;
    field->value.number = field->status == OK ? 26562 : 1;
  }
  return OK;
}
