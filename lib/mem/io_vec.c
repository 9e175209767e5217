#include <string.h>

#include "vscsi/mem.h"

void io_cursor_skip(struct io_cursor *cursor, size_t bytes)
{
	while (bytes)
		bytes -= io_cursor_next(cursor, bytes).iov_len;
}

void io_cursor_read(struct io_cursor *cursor, void *to, size_t bytes)
{
	while (bytes) {
		struct iovec piece = io_cursor_next(cursor, bytes);

		to = mempcpy(to, piece.iov_base, piece.iov_len);
		bytes -= piece.iov_len;
	}
}

void io_cursor_write(struct io_cursor *cursor, const void *from, size_t bytes)
{
	while (bytes) {
		struct iovec piece = io_cursor_next(cursor, bytes);

		memcpy(piece.iov_base, from, piece.iov_len);
		from = (const uint8_t *)from + piece.iov_len;
		bytes -= piece.iov_len;
	}
}

/* Returns how many of `bytes` the vector has from `offset` on. */
static size_t seek(struct io_cursor *cursor, const struct io_vec *vec, size_t offset, size_t bytes)
{
	*cursor = (struct io_cursor){ vec->iov, 0 };
	if (offset >= vec->bytes)
		return 0;
	io_cursor_skip(cursor, offset);
	return MIN(bytes, vec->bytes - offset);
}

size_t io_vec_read(const struct io_vec *vec, size_t offset, void *to, size_t bytes)
{
	struct io_cursor cursor;

	bytes = seek(&cursor, vec, offset, bytes);
	io_cursor_read(&cursor, to, bytes);
	return bytes;
}

size_t io_vec_write(const struct io_vec *vec, size_t offset, const void *from, size_t bytes)
{
	struct io_cursor cursor;

	bytes = seek(&cursor, vec, offset, bytes);
	io_cursor_write(&cursor, from, bytes);
	return bytes;
}

void io_vec_truncate(struct io_vec *vec, uint32_t bytes)
{
	struct io_cursor end = { vec->iov, 0 };

	if (bytes >= vec->bytes)
		return;
	io_cursor_skip(&end, bytes);
	vec->bytes = bytes;
	vec->count = end.segment - vec->iov;
	if (end.offset)
		vec->iov[vec->count++].iov_len = end.offset;
}
