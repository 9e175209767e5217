/* The guest's memory, and the rings in it. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vm.h"

#define DEFAULT_RING_SIZE 128	    /* QEMU's */
#define MEMORY_UNIT	  (2 * MiB) /* a hugepage; some back ends take no other multiple */

void *frontend_allocate_small(struct frontend *frontend, size_t bytes)
{
	frontend->next_small += bytes;
	return frontend->next_small - bytes;
}

void *frontend_allocate_pages(struct frontend *frontend, size_t bytes)
{
	void *start = frontend->next_page;

	frontend->next_page += roundup(bytes, PAGE_BYTES);
	return start;
}

void *frontend_allocate_scattered(struct frontend *frontend, size_t bytes, size_t alignment)
{
	size_t places = (frontend->cell_bytes - bytes) / alignment + 1;

	return *frontend->next_cell++ + nrand48(frontend->random_state) % places * alignment;
}

static void shuffle_cells(struct frontend *frontend, size_t count)
{
	frontend->next_cell = frontend->cells = xalloc(count * sizeof(*frontend->cells));
	for (size_t i = 0; i < count; i++) {
		size_t other = nrand48(frontend->random_state) % (i + 1);

		frontend->cells[i] = frontend->cells[other];
		frontend->cells[other] = frontend_allocate_pages(frontend, frontend->cell_bytes);
	}
}

static size_t choose_cell_bytes(const struct frontend_config *config, size_t count)
{
	return MAX(config->scatter_bytes / count / PAGE_BYTES * PAGE_BYTES,
		   roundup(frontend_largest_piece_bytes(config), PAGE_BYTES));
}

static int choose_ring_size(struct frontend *frontend, struct error *error)
{
	const struct frontend_config *config = &frontend->config;
	uint64_t needed =
		(uint64_t)MAX(config->depth, 1) * frontend_descriptors_per_request(config);

	if (needed > FRONTEND_MAX_RING_SIZE)
		return fail(error, EINVAL,
			    "%lu descriptors do not fit a ring of %d; lower the depth or the "
			    "segments, or use indirect descriptors",
			    needed, FRONTEND_MAX_RING_SIZE);
	frontend->ring_size = DEFAULT_RING_SIZE;
	while (frontend->ring_size < needed)
		frontend->ring_size *= 2;
	return 0;
}

static int create_file(const char *name, size_t bytes, unsigned flags)
{
	int fd = memfd_create(name, MFD_CLOEXEC | flags);

	if (fd >= 0 && ftruncate(fd, bytes)) {
		close(fd);
		return -1;
	}
	return fd;
}

static int map_memory(struct frontend *frontend, size_t bytes, struct error *error)
{
	bool huge = frontend->config.huge_pages;
	void *memory = MAP_FAILED;

	bytes = roundup(bytes, MEMORY_UNIT);
	frontend->memory_fd = create_file("guest", bytes, huge ? MFD_HUGETLB : 0);
	if (frontend->memory_fd >= 0)
		memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, frontend->memory_fd,
			      0);
	if (memory == MAP_FAILED)
		return fail(error, ENOMEM, "cannot get %lu MiB of guest memory (%m)%s", bytes / MiB,
			    huge ? "; raise vm.nr_hugepages" : "");
	frontend->memory = memory;
	frontend->memory_bytes = bytes;
	return 0;
}

static int create_rings(struct frontend *frontend, size_t bytes_each, struct error *error)
{
	frontend->rings = xalloc(frontend->ring_count * sizeof(*frontend->rings));
	for (unsigned i = 0; i < frontend->ring_count; i++)
		frontend_queue_init(&frontend->rings[i], frontend,
				    frontend_allocate_pages(frontend, bytes_each));
	if (frontend->rings[frontend->ring_count - 1].error_fd < 0)
		return fail(error, EMFILE, "cannot make eventfds (%m); raise the open-file limit");
	return 0;
}

static int create_log(struct frontend *frontend, struct error *error)
{
	frontend->log_bytes = frontend->memory_bytes / PAGE_BYTES / 8;
	frontend->log_fd = create_file("dirty-log", frontend->log_bytes, 0);
	if (frontend->log_fd < 0)
		return fail(error, ENOMEM, "cannot make the dirty log (%m)");
	return 0;
}

int frontend_memory_create(struct frontend *frontend, struct error *error)
{
	const struct frontend_config *config = &frontend->config;
	size_t requests = (size_t)config->queues * config->depth + 1; /* one probes */
	size_t small_bytes =
		roundup(requests * frontend_small_bytes_per_request(config), PAGE_BYTES);
	size_t cell_count = requests * frontend_pieces_per_request(config);
	size_t zero_bytes = 2 * roundup(config->request_bytes, PAGE_BYTES);
	size_t ring_bytes, data_bytes;
	int result = choose_ring_size(frontend, error);

	if (result)
		return result;
	ring_bytes = roundup(vring_size(frontend->ring_size, CACHE_LINE), PAGE_BYTES);
	frontend->cell_bytes = choose_cell_bytes(config, cell_count);
	data_bytes = config->scatter_bytes ? cell_count * frontend->cell_bytes
					   : requests * frontend_data_bytes_per_request(config);
	result = map_memory(frontend,
			    PAGE_BYTES + small_bytes + zero_bytes +
				    frontend->ring_count * ring_bytes + data_bytes,
			    error);
	if (result)
		return result;
	/* Some back ends take address 0 for no address. */
	frontend->next_page = frontend->memory + PAGE_BYTES;
	frontend->next_small = frontend_allocate_pages(frontend, small_bytes);
	frontend->zeroes = frontend_allocate_pages(frontend, zero_bytes);
	frontend->next_segment = frontend->segments =
		xalloc(requests * frontend_segments_per_request(config) * sizeof(uint8_t *));
	result = create_rings(frontend, ring_bytes, error);
	if (config->scatter_bytes)
		shuffle_cells(frontend, cell_count);
	return !result && config->dirty_log ? create_log(frontend, error) : result;
}

void frontend_memory_free(struct frontend *frontend)
{
	for (unsigned i = 0; frontend->rings && i < frontend->ring_count; i++) {
		close_if_open(frontend->rings[i].kick_fd);
		close_if_open(frontend->rings[i].call_fd);
		close_if_open(frontend->rings[i].error_fd);
	}
	free(frontend->rings);
	free(frontend->segments);
	free(frontend->cells);
	if (frontend->memory)
		munmap(frontend->memory, frontend->memory_bytes);
	close_if_open(frontend->memory_fd);
	close_if_open(frontend->inflight_fd);
	close_if_open(frontend->log_fd);
}
