/*
 * Drives that stray from the specification, as SPDK's and Linux's drivers record them. Their other
 * entries need none here: queues and PRP lists always have the sizes and alignment that those
 * drives want, ranges always go by PRP, and this driver uses no interrupts or power states.
 */
#include "pcie.h"

#define ANY_DEVICE 0xffff

#define INTEL_DC (NVME_QUIRK_VENDOR_STRIPE | NVME_QUIRK_DELAY_AFTER_FUNCTION_RESET)

static const struct {
	uint16_t vendor_id, device_id;
	unsigned quirks;
} table[] = {
	/* Silicon Motion */
	{ 0x126f, 0x2263, NVME_QUIRK_NO_DESCRIPTOR_LIST },
	/* Samsung */
	{ 0x144d, 0xa809, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x144d, 0xa80b, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x144d, 0xa821, NVME_QUIRK_DELAY_AFTER_DISABLE },
	{ 0x144d, 0xa822, NVME_QUIRK_DELAY_AFTER_DISABLE | NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x144d, 0xa826, NVME_QUIRK_DELAY_AFTER_DISABLE },
	/* SanDisk */
	{ 0x15b7, 0x2001, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* Phison */
	{ 0x1987, 0x5019, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x1987, 0x5021, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* Huawei */
	{ 0x19e5, ANY_DEVICE, NVME_QUIRK_BROKEN_SGL },
	/* Lexar */
	{ 0x1b4b, 0x1092, NVME_QUIRK_NO_DESCRIPTOR_LIST },
	/* Seagate */
	{ 0x1bb1, 0x0100, NVME_QUIRK_DELAY_AFTER_DISABLE | NVME_QUIRK_NO_DESCRIPTOR_LIST },
	/* HGST */
	{ 0x1c58, 0x0003, NVME_QUIRK_DELAY_AFTER_DISABLE },
	{ 0x1c58, 0x0023, NVME_QUIRK_DELAY_AFTER_DISABLE },
	/* SK hynix */
	{ 0x1c5c, 0x1504, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x1c5c, 0x1d59, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* Memblaze */
	{ 0x1c5f, 0x0540, NVME_QUIRK_DELAY_AFTER_DISABLE },
	/* UMIS */
	{ 0x1cc4, 0x6302, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x1cc4, 0x6303, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* CNEX Labs */
	{ 0x1d1d, 0x1f1f, NVME_QUIRK_BASIC_IDENTIFY },
	/* SPCC */
	{ 0x1d97, 0x2263, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* Kingston */
	{ 0x2646, 0x5016, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x2646, 0x5018, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x2646, 0x501a, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x2646, 0x501b, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x2646, 0x501e, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x2646, 0x502f, NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* Intel */
	{ 0x8086, 0x0953, INTEL_DC },
	{ 0x8086, 0x0a53, INTEL_DC },
	{ 0x8086, 0x0a54, INTEL_DC },
	{ 0x8086, 0x0a55, NVME_QUIRK_VENDOR_STRIPE },
	{ 0x8086, 0x0b60, NVME_QUIRK_VENDOR_STRIPE },
	{ 0x8086, 0x5845, NVME_QUIRK_BASIC_IDENTIFY | NVME_QUIRK_BROKEN_WRITE_ZEROES },
	{ 0x8086, 0xf1a5, NVME_QUIRK_MEDIUM_PRIORITY | NVME_QUIRK_BROKEN_WRITE_ZEROES },
	/* VirtualBox */
	{ 0x80ee, 0x4e56, NVME_QUIRK_DELAY_AFTER_QUEUE_CREATION },
};

unsigned nvme_quirks(uint16_t vendor_id, uint16_t device_id)
{
	for (unsigned i = 0; i < ARRAY_SIZE(table); i++)
		if (table[i].vendor_id == vendor_id &&
		    (table[i].device_id == device_id || table[i].device_id == ANY_DEVICE))
			return table[i].quirks;
	return 0;
}
