/*
 * Drives that stray from the specification, as SPDK's driver records them. Its other entries need
 * none here: queues always have the sizes that those drives want, and ranges always go by PRP.
 */
#include "controller.h"

#define ANY_DEVICE 0xffff

#define INTEL_DC (NVME_QUIRK_VENDOR_STRIPE | NVME_QUIRK_REST_AFTER_FUNCTION_RESET)

static const struct {
	uint16_t vendor_id, device_id;
	unsigned quirks;
} table[] = {
	{ 0x144d, 0xa821, NVME_QUIRK_REST_AFTER_DISABLE }, /* Samsung */
	{ 0x144d, 0xa822, NVME_QUIRK_REST_AFTER_DISABLE },
	{ 0x144d, 0xa826, NVME_QUIRK_REST_AFTER_DISABLE },
	{ 0x19e5, ANY_DEVICE, NVME_QUIRK_BROKEN_SGL },	   /* Huawei */
	{ 0x1c5f, 0x0540, NVME_QUIRK_REST_AFTER_DISABLE }, /* Memblaze */
	{ 0x1d1d, 0x1f1f, NVME_QUIRK_BASIC_IDENTIFY },	   /* CNEX Labs */
	{ 0x8086, 0x0953, INTEL_DC },
	{ 0x8086, 0x0a53, INTEL_DC },
	{ 0x8086, 0x0a54, INTEL_DC },
	{ 0x8086, 0x0a55, NVME_QUIRK_VENDOR_STRIPE },
	{ 0x8086, 0x0b60, NVME_QUIRK_VENDOR_STRIPE },
	{ 0x80ee, 0x4e56, NVME_QUIRK_REST_AFTER_QUEUE_CREATION }, /* VirtualBox */
};

unsigned nvme_quirks(uint16_t vendor_id, uint16_t device_id)
{
	for (unsigned i = 0; i < ARRAY_SIZE(table); i++)
		if (table[i].vendor_id == vendor_id &&
		    (table[i].device_id == device_id || table[i].device_id == ANY_DEVICE))
			return table[i].quirks;
	return 0;
}
