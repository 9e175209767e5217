/* The data of a Reservation Report. */
#include <stdlib.h>
#include <string.h>

#include "bdev/nvme/multipath.h"

static void check(const struct bdev_reservation_report *report)
{
	if (report->count > BDEV_MAX_REGISTRANTS || report->type > 8 || report->type == 2 ||
	    report->type == 4)
		abort();
	for (unsigned i = 0; i < report->count; i++)
		for (unsigned j = 0; j < i; j++)
			if (uuid_compare(report->registrants[i].host_id,
					 report->registrants[j].host_id) == 0)
				abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	size_t size = MAX(bytes, sizeof(struct nvme_resv_status));
	struct nvme_resv_status *status = calloc(1, size);
	struct bdev_reservation_report report;

	memcpy(status, data, bytes);
	if (bdev_nvme_parse_report(status, size, &report, NULL) == 0)
		check(&report);
	free(status);
	return 0;
}
