/* Telling an image in a container format, whose bytes are not the disk's, from a raw one. */
#include <string.h>
#include <unistd.h>

#include "file.h"

#define SIGNATURE(format, offset, text)                                                            \
	{                                                                                          \
		format, offset, text, sizeof(text) - 1                                             \
	}

/* Under qemu-img's names. A fixed VHD has only a footer, and works as a raw image. */
static const struct signature {
	const char *format;
	unsigned offset;
	const char *bytes;
	unsigned length;
} signatures[] = {
	SIGNATURE("qcow", 0, "QFI\xfb\0\0\0\1"),
	SIGNATURE("qcow2", 0, "QFI\xfb"),
	SIGNATURE("qed", 0, "QED\0"),
	SIGNATURE("vmdk", 0, "KDMV"),
	SIGNATURE("vmdk", 0, "COWD"),
	SIGNATURE("vmdk", 0, "# Disk DescriptorFile"),
	SIGNATURE("vdi", 64, "\x7f\x10\xda\xbe"),
	SIGNATURE("vhdx", 0, "vhdxfile"),
	SIGNATURE("vpc", 0, "conectix"),
	SIGNATURE("parallels", 0, "WithoutFreeSpace"),
	SIGNATURE("parallels", 0, "WithouFreSpacExt"),
	SIGNATURE("bochs", 0, "Bochs Virtual HD Image"),
};

int file_check_raw(const struct file_disk *disk, struct error *error)
{
	alignas(PAGE_BYTES) char head[PAGE_BYTES] = "";

	if (pread(disk->fd, head, sizeof(head), 0) < 0)
		return fail(error, EIO, "Cannot read the start of %s: %m.", disk->path);
	for (unsigned i = 0; i < ARRAY_SIZE(signatures); i++) {
		const struct signature *known = &signatures[i];

		if (memcmp(head + known->offset, known->bytes, known->length) == 0)
			return fail(
				error, EINVAL,
				"%s is a %s image, and only raw ones can be served. Convert it "
				"with `qemu-img convert -f %s -O raw IMAGE NEW_IMAGE`. If it is "
				"raw, and a guest wrote that header, pass `format` as `raw`.",
				disk->path, known->format, known->format);
	}
	return 0;
}
