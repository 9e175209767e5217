/* What the parts of the front end share. */
#pragma once

#include "vscsi/frontend.h"
#include "wire.h"

#define SCSI_FIRST_REQUEST_RING 2 /* after those for control and events */

struct wire_inflight {
	uint64_t bytes;
	uint64_t offset;
	uint16_t rings;
	uint16_t ring_size;
	uint32_t padding;
};

struct frontend {
	struct frontend_config config;
	char *socket_path;
	struct wire wire;
	uint64_t features;
	uint64_t protocol_features;

	/* Guest memory: one region, from guest address 0, in which nothing is freed. */
	int memory_fd;
	uint8_t *memory;
	size_t memory_bytes;
	uint8_t *next_small;
	uint8_t *next_page;
	uint8_t *zeroes;		    /* twice a request's size */
	uint8_t **segments, **next_segment; /* of every request's buffers */

	/* Scattered memory is cut into equal cells, each of which holds one piece. */
	uint8_t **cells, **next_cell;
	size_t cell_bytes;
	unsigned short random_state[3];

	unsigned ring_count;
	unsigned ring_size;
	struct frontend_queue *rings;
	struct frontend_request probe;

	int inflight_fd;
	struct wire_inflight inflight;
	int log_fd;
	uint64_t log_bytes;
};

static inline uint64_t frontend_guest_address(const struct frontend *frontend, const void *pointer)
{
	return (const uint8_t *)pointer - frontend->memory;
}

/* memory.c. Everything that the negotiated configuration needs: memory, rings and dirty log. */
int frontend_memory_create(struct frontend *frontend, struct error *error);
void frontend_memory_free(struct frontend *frontend);
void *frontend_allocate_small(struct frontend *frontend, size_t bytes);
void *frontend_allocate_pages(struct frontend *frontend, size_t bytes);
void *frontend_allocate_scattered(struct frontend *frontend, size_t bytes, size_t alignment);

/* queue.c */
void frontend_queue_init(struct frontend_queue *queue, struct frontend *frontend, void *memory);
uint16_t frontend_used_index(const struct frontend_queue *queue);

/* request.c */
unsigned frontend_descriptors_per_request(const struct frontend_config *config); /* in the ring */
size_t frontend_small_bytes_per_request(const struct frontend_config *config);
size_t frontend_data_bytes_per_request(const struct frontend_config *config);
size_t frontend_segments_per_request(const struct frontend_config *config); /* in all buffers */
size_t frontend_pieces_per_request(const struct frontend_config *config);
size_t frontend_largest_piece_bytes(const struct frontend_config *config);
/* A SCSI command other than an op, which reads up to a sector. The caller then sets the CDB. */
void frontend_prepare_query(struct frontend_request *request, const struct frontend_disk *disk,
			    uint32_t bytes);
