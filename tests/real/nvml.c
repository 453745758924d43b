/* A mock of libnvidia-ml.so.1, for NVIDIA's own nvidia-smi to run on.
 *
 * Every answer comes from the file that MOCK_NVML names, read afresh at each call. A line is
 * "GPU key value", where GPU is an index or `*`, and the last line that fits wins. A value of "!N"
 * is NVML's error N, and a missing key is "not supported". The key `fails` gives the error of every
 * call that has to reach the GPU itself. nvml.py writes the file and stubs the remaining calls.
 */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call) do { nvmlReturn_t error = (call); if (error) return error; } while (0)
#define SYSTEM ((nvmlDevice_t)NULL)
#define MAX_GPUS 16
#define PRIVATE_CALLS 400
#define PRIVATE_PROCESS_LIST 213

/* nvidia-smi may look inside a handle, so each is real memory. */
static char handles[MAX_GPUS][4096];

static int index_of(nvmlDevice_t gpu) {
    return gpu ? ((char *)gpu - handles[0]) / (long)sizeof *handles : -1;
}

/* What the driver knows without asking the GPU. */
static nvmlReturn_t known(nvmlDevice_t gpu, const char *key, char *text, unsigned size) {
    char line[256], who[8], name[64], value[128], found[128] = "!3";
    FILE *file = fopen(getenv("MOCK_NVML"), "r");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%7s %63s %127[^\n]", who, name, value) == 3 && !strcmp(name, key) &&
            (*who == '*' || atoi(who) == index_of(gpu)))
            strcpy(found, value);
    fclose(file);
    if (*found == '!') return atoi(found + 1);
    snprintf(text, size, "%s", found);
    return NVML_SUCCESS;
}

static nvmlReturn_t status(nvmlDevice_t gpu, const char *key) {
    char code[16] = "0";
    known(gpu, key, code, sizeof code);
    return atoi(code);
}

static nvmlReturn_t asked(nvmlDevice_t gpu, const char *key, char *text, unsigned size) {
    TRY(status(gpu, "fails"));
    return known(gpu, key, text, size);
}

#define NUMBER_FROM(source, gpu, key, target) do { \
    char digits[32]; \
    TRY(source(gpu, key, digits, sizeof digits)); \
    target = strtoull(digits, NULL, 0); \
} while (0)
#define NUMBER(key, target) NUMBER_FROM(asked, gpu, key, target)
#define GETTER(name, type, key) \
    nvmlReturn_t name(nvmlDevice_t gpu, type *out) { NUMBER(key, *out); return NVML_SUCCESS; }
#define TEXT_GETTER(name, source, key) \
    nvmlReturn_t name(nvmlDevice_t gpu, char *out, unsigned size) { \
        return source(gpu, key, out, size); \
    }

nvmlReturn_t not_supported(void) { return NVML_ERROR_NOT_SUPPORTED; }

nvmlReturn_t nvmlInit_v2(void) { return status(SYSTEM, "init"); }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return status(SYSTEM, "init"); }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t error) {
    switch (error) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_TIMEOUT: return "Timeout";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_RESET_REQUIRED: return "GPU requires reset";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
    case NVML_ERROR_INSUFFICIENT_RESOURCES: return "Insufficient Resources";
    default: return "Unknown Error";
    }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return known(SYSTEM, "driver", out, size);
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *out, unsigned size) {
    return known(SYSTEM, "driver", stpcpy(out, "12."), size - 3);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 12020;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetProcessName(unsigned pid, char *out, unsigned size) {
    return known(SYSTEM, "program", out, size);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    NUMBER_FROM(known, SYSTEM, "count", *count);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *gpu) {
    if (index >= MAX_GPUS) return NVML_ERROR_INVALID_ARGUMENT;
    *gpu = (nvmlDevice_t)handles[index];
    return status(*gpu, "handle");
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t gpu, unsigned *index) {
    *index = index_of(gpu);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t gpu, unsigned *minor) {
    return nvmlDeviceGetIndex(gpu, minor);
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t gpu, unsigned *is_mig) {
    *is_mig = 0;
    return NVML_SUCCESS;
}

TEXT_GETTER(nvmlDeviceGetName, known, "name")
TEXT_GETTER(nvmlDeviceGetUUID, known, "uuid")
TEXT_GETTER(nvmlDeviceGetSerial, asked, "serial")
TEXT_GETTER(nvmlDeviceGetVbiosVersion, asked, "vbios")
GETTER(nvmlDeviceGetArchitecture, nvmlDeviceArchitecture_t, "architecture")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "width")
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "generation")
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, unsigned long long, "reasons")
GETTER(nvmlDeviceGetCurrentClocksEventReasons, unsigned long long, "reasons")
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retirement_pending")

nvmlReturn_t nvmlDeviceGetSupportedClocksThrottleReasons(nvmlDevice_t gpu,
                                                         unsigned long long *reasons) {
    *reasons = 0x1ff;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t gpu, nvmlPciInfo_t *pci) {
    memset(pci, 0, sizeof *pci);
    NUMBER_FROM(known, gpu, "bus", pci->bus);
    sprintf(pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, pci->bus, 0);
    sprintf(pci->busIdLegacy, NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, 0, (uint8_t)pci->bus, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfoExt(nvmlDevice_t gpu, nvmlPciInfoExt_t *pci) {
    *pci = (nvmlPciInfoExt_t){.version = pci->version, .baseClass = 3, .subClass = 2};
    NUMBER_FROM(known, gpu, "bus", pci->bus);
    sprintf(pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, pci->bus, 0);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t gpu, nvmlMemory_t *memory) {
    NUMBER("memory_mib", memory->total);
    memory->free = memory->total <<= 20;
    memory->used = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t gpu, nvmlMemory_v2_t *memory) {
    NUMBER("memory_mib", memory->total);
    memory->free = memory->total <<= 20;
    memory->used = memory->reserved = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t gpu, unsigned *now, unsigned *pending) {
    NUMBER("mig", *now = *pending);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t gpu, nvmlEnableState_t *now,
                                  nvmlEnableState_t *pending) {
    NUMBER("ecc", *now = *pending);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t gpu, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t since, unsigned long long *count) {
    NUMBER("ecc", *count);
    if (!*count) return NVML_ERROR_NOT_SUPPORTED;
    NUMBER(type == NVML_MEMORY_ERROR_TYPE_CORRECTED ? "corrected" : "uncorrected", *count);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t gpu, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    *corrected = *uncorrected = 0;
    NUMBER("remap_pending", *pending);
    NUMBER("remap_failed", *failed);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *rates) {
    NUMBER("utilization", rates->gpu = rates->memory);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t gpu, nvmlTemperatureSensors_t sensor,
                                      unsigned *celsius) {
    NUMBER("temperature", *celsius);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t gpu, nvmlGpuFabricInfo_t *fabric) {
    *fabric = (nvmlGpuFabricInfo_t){.status = status(gpu, "fabric_status")};
    NUMBER("fabric_state", fabric->state);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t gpu, nvmlGpuFabricInfoV_t *fabric) {
    *fabric = (nvmlGpuFabricInfoV_t){fabric->version, .status = status(gpu, "fabric_status")};
    NUMBER("fabric_state", fabric->state);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t gpu, unsigned link, nvmlEnableState_t *active) {
    unsigned links, down;
    NUMBER("links", links);
    NUMBER("links_down", down);
    if (link >= links) return NVML_ERROR_INVALID_ARGUMENT;
    *active = link < links - down;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkErrorCounter(nvmlDevice_t gpu, unsigned link,
                                             nvmlNvLinkErrorCounter_t kind,
                                             unsigned long long *count) {
    *count = 0;
    if (link == 0 && kind == NVML_NVLINK_ERROR_DL_CRC_FLIT) NUMBER("crc_errors", *count);
    return NVML_SUCCESS;
}

static nvmlReturn_t answer_field(nvmlDevice_t gpu, nvmlFieldValue_t *field) {
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.ullVal = 0;
    switch (field->fieldId) {
    case NVML_FI_DEV_NVLINK_LINK_COUNT:
        NUMBER("links", field->value.uiVal);
        return NVML_SUCCESS;
    case NVML_FI_DEV_NVLINK_SPEED_MBPS_L0 ... NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON:
    case NVML_FI_DEV_NVLINK_SPEED_MBPS_L6 ... NVML_FI_DEV_NVLINK_SPEED_MBPS_L11:
    case NVML_FI_DEV_NVLINK_GET_SPEED:
        NUMBER("link_mbps", field->value.uiVal);
        return NVML_SUCCESS;
    case NVML_FI_DEV_NVLINK_GET_STATE:
        return nvmlDeviceGetNvLinkState(gpu, field->scopeId, &field->value.uiVal);
    case NVML_FI_DEV_NVLINK_GET_VERSION:
        field->value.uiVal = 7;
        return NVML_SUCCESS;
    case NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY ... NVML_FI_DEV_NVLINK_ERROR_DL_CRC:
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        return nvmlDeviceGetNvLinkErrorCounter(gpu, field->scopeId,
                                               field->fieldId - NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
                                               &field->value.ullVal);
    default:
        return NVML_ERROR_NOT_SUPPORTED;
    }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t gpu, int count, nvmlFieldValue_t *fields) {
    TRY(status(gpu, "fails"));
    for (int i = 0; i < count; i++) fields[i].nvmlReturn = answer_field(gpu, &fields[i]);
    return NVML_SUCCESS;
}

/* Each entry of the private list of processes starts with the process id. */
static nvmlReturn_t list_processes(nvmlDevice_t gpu, unsigned *count, unsigned *first_pid) {
    unsigned pid;
    NUMBER_FROM(known, gpu, "pid", pid);
    *count = pid != 0;
    if (pid) *first_pid = pid;
    return NVML_SUCCESS;
}

/* nvidia-smi also calls through a table that has no header. Its first entry is its size. */
nvmlReturn_t nvmlInternalGetExportTable(void **out, void *id) {
    static void *table[PRIVATE_CALLS] = {(void *)sizeof table};
    for (int i = 1; i < PRIVATE_CALLS; i++) table[i] = not_supported;
    table[PRIVATE_PROCESS_LIST] = list_processes;
    *out = table;
    return NVML_SUCCESS;
}
