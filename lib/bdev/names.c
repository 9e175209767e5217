/* Ops and statuses in words. */
#include "vscsi/bdev.h"

const char *bdev_op_name(enum bdev_op op)
{
	static const char *const names[BDEV_OP_COUNT] = {
		[BDEV_READ] = "read",
		[BDEV_WRITE] = "write",
		[BDEV_UNMAP] = "unmap",
		[BDEV_WRITE_ZEROES] = "write_zeroes",
		[BDEV_FLUSH] = "flush",
		[BDEV_COPY] = "copy",
		[BDEV_QUERY_EXTENT] = "query_extent",
		[BDEV_WRITE_SAME] = "write_same",
		[BDEV_COMPARE_AND_WRITE] = "compare_and_write",
	};

	return names[op];
}

const char *bdev_status_text(enum bdev_status status)
{
	switch (status) {
	case BDEV_OK:
		return "no error";
	case BDEV_IO_ERROR:
		return "the storage has had an I/O error";
	case BDEV_NO_SPACE:
		return "the storage is full";
	case BDEV_NO_DEVICE:
		return "the storage has gone";
	case BDEV_OUT_OF_RANGE:
		return "it is beyond the end of the disk";
	case BDEV_READ_ONLY:
		return "the disk is read-only";
	case BDEV_UNSUPPORTED:
		return "the disk does not offer it";
	case BDEV_BAD_GUARD:
		return "a block does not match its checksum";
	case BDEV_BAD_APP_TAG:
		return "a block has the wrong application tag";
	case BDEV_BAD_REF_TAG:
		return "a block has the wrong reference tag";
	case BDEV_MISCOMPARE:
		return "the data differ";
	case BDEV_CONFLICT:
		return "another host has reserved the storage";
	case BDEV_CANCELLED:
		return "it was cancelled while it waited";
	}
	return "it has no valid status";
}
