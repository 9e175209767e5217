/* Blocklisting, and whether a connection has been lately, which only old OSD maps can tell. */
#include <arpa/inet.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rbd.h"

#define CLOCK_SKEW_S 300 /* between this host and the monitors */
#define DUMP_COMMAND "\"prefix\": \"osd dump\", \"format\": \"json\""

struct address {
	int family; /* 0 if the text was no address */
	uint8_t ip[sizeof(struct in6_addr)];
	unsigned long
		suffix; /* a client's nonce, 0 for its whole host, or a range's prefix length */
};

/* From "[type:]ip:port/suffix", where an IPv6 address is in brackets. */
static struct address parse_address(const char *text)
{
	const char *slash = strrchr(text, '/'), *bracket = strrchr(text, '['), *start, *end;
	struct address address = { .family = bracket ? AF_INET6 : AF_INET };
	char ip[INET6_ADDRSTRLEN];

	end = strrchr(text, bracket ? ']' : ':');
	if (!slash || !end)
		return (struct address){ 0 };
	start = bracket ?: memrchr(text, ':', end - text);
	start = start ? start + 1 : text;
	snprintf(ip, sizeof(ip), "%.*s", (int)(end - start), start);
	address.suffix = strtoul(slash + 1, NULL, 10);
	return inet_pton(address.family, ip, address.ip) == 1 ? address : (struct address){ 0 };
}

static bool share_prefix(const struct address *a, const struct address *b, unsigned long bits)
{
	for (unsigned bit = 0; bit < MIN(bits, sizeof(a->ip) * CHAR_BIT); bit++)
		if ((a->ip[bit / CHAR_BIT] ^ b->ip[bit / CHAR_BIT]) & 0x80 >> bit % CHAR_BIT)
			return false;
	return a->family == b->family;
}

static bool is_listed(json_object *list, bool of_ranges, const struct address *ours)
{
	if (!json_object_is_type(list, json_type_object))
		return false;
	json_object_object_foreach(list, text, expiry) {
		struct address entry = parse_address(text);

		(void)expiry;
		if (share_prefix(&entry, ours, of_ranges ? entry.suffix : ULONG_MAX) &&
		    (of_ranges || entry.suffix == 0 || entry.suffix == ours->suffix))
			return true;
	}
	return false;
}

/* What matters of one OSD map. */
struct map {
	int64_t epoch;
	time_t made;
	bool lists_us;
};

static int parse_map(json_object *dump, const struct address *ours, struct map *map)
{
	const char *modified = json_object_get_string(json_object_object_get(dump, "modified"));
	struct tm made = { 0 };
	const char *rest = modified ? strptime(modified, "%Y-%m-%dT%H:%M:%S.", &made) : NULL;

	if (!rest || !strptime(rest + strspn(rest, "0123456789"), "%z", &made))
		return -EPROTO;
	map->made = -made.tm_gmtoff; /* which timegm() clears */
	map->made += timegm(&made);
	map->epoch = json_object_get_int64(json_object_object_get(dump, "epoch"));
	map->lists_us = is_listed(json_object_object_get(dump, "blocklist"), false, ours) ||
			is_listed(json_object_object_get(dump, "range_blocklist"), true, ours);
	return 0;
}

/* Epoch 0 is the newest. -ENOENT if the monitors no longer have it. */
static int read_map(rados_t cluster, int64_t epoch, const struct address *ours, struct map *map)
{
	char *command = epoch ? xasprintf("{" DUMP_COMMAND ", \"epoch\": %" PRId64 "}", epoch)
			      : xstrdup("{" DUMP_COMMAND "}");
	char *reply = NULL;
	size_t bytes = 0;
	int rc = libceph.rados_mon_command(cluster, &(const char *){ command }, 1, NULL, 0, &reply,
					   &bytes, NULL, NULL);

	if (rc == 0) {
		char *text = xasprintf("%.*s", (int)bytes, reply ?: "");
		json_object *dump = json_tokener_parse(text);

		rc = parse_map(dump, ours, map);
		json_object_put(dump);
		free(text);
	}
	libceph.rados_buffer_free(reply);
	free(command);
	return rc;
}

static int our_address(rados_t cluster, struct address *address)
{
	char *text;
	int rc = libceph.rados_getaddrs(cluster, &text);

	if (rc)
		return rc;
	*address = parse_address(text);
	free(text);
	return address->family ? 0 : -EPROTO;
}

int ceph_blocklist(struct ceph_disk *disk, const char *address, uint32_t seconds)
{
	return libceph.rados_blocklist_add(disk->cluster, (char *)address, seconds)
		       ?: libceph.rados_wait_for_latest_osdmap(disk->cluster);
}

int ceph_is_blocklisted(struct ceph_disk *disk, const char *address)
{
	struct address parsed = parse_address(address);
	struct map map = { 0 };

	return read_map(disk->cluster, 0, &parsed, &map) ?: map.lists_us;
}

int ceph_skip_old_blocklists(struct ceph_disk *disk, struct error *error)
{
	struct map map;
	int rc = read_map(disk->cluster, 0, &(struct address){ 0 }, &map);

	if (rc)
		return ceph_failure(disk, "read the OSD map for", rc, error);
	disk->lease.searched_epoch = map.epoch;
	return 0;
}

int ceph_search_blocklists(struct ceph_disk *disk, time_t since)
{
	struct address ours;
	struct map map = { 0 };
	int rc = our_address(disk->cluster, &ours) ?: read_map(disk->cluster, 0, &ours, &map);
	int64_t newest = map.epoch;

	while (rc == 0 && !map.lists_us && map.epoch > disk->lease.searched_epoch + 1 &&
	       map.made >= since - CLOCK_SKEW_S)
		rc = disk->lease.ending ? -ECANCELED
					: read_map(disk->cluster, map.epoch - 1, &ours, &map);
	if (rc == -ENOENT)
		rc = newest && map.made < since ? 0 : -ENODATA;
	if (rc)
		return rc;
	disk->lease.searched_epoch = newest;
	return map.lists_us ? -EBLOCKLISTED : 0;
}
