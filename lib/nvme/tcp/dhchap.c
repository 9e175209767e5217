#include "dhchap.h"

#include <gcrypt.h>
#include <isa-l/crc.h>
#include <resolv.h>
#include <stdlib.h>
#include <string.h>

#define SECRET_PREFIX	 "DHHC-1:0" /* then the hash's ID, and the rest between two colons */
#define MAX_BASE64_BYTES 92
#define EXPONENT_BITS	 512 /* RFC 7919 asks for 400 in its largest group */
#define GUARD_BITS	 64

static const int algorithms[DHCHAP_HASH_IDS] = { 0, GCRY_MD_SHA256, GCRY_MD_SHA384,
						 GCRY_MD_SHA512 };

/* RFC 7919's groups, which libgcrypt lacks. See prime_of(). */
static const struct {
	unsigned bits, offset;
} groups[DHCHAP_GROUP_IDS] = {
	{ 0, 0 },	   { 2048, 560316 },   { 3072, 2625351 },
	{ 4096, 5736041 }, { 6144, 15705020 }, { 8192, 10965728 },
};

size_t dhchap_hash_bytes(uint8_t hash)
{
	return gcry_md_get_algo_dlen(algorithms[hash]);
}

size_t dhchap_group_bytes(uint8_t group)
{
	return groups[group].bits / CHAR_BIT;
}

void dhchap_random(void *buffer, size_t bytes)
{
	gcry_randomize(buffer, bytes, GCRY_STRONG_RANDOM);
}

/* ---- Secrets ---- */

/* The value is followed by its CRC-32. */
static bool decode_value(struct dhchap_secret *secret, const char *text, size_t length)
{
	char base64[MAX_BASE64_BYTES + 1] = { 0 };
	uint8_t raw[MAX_BASE64_BYTES];
	int bytes;
	bool valid;

	memcpy(base64, text, length);
	bytes = b64_pton(base64, raw, sizeof(raw)) - (int)sizeof(uint32_t);
	valid = (bytes == 32 || bytes == 48 || bytes == 64) &&
		!memcmp(raw + bytes, &(uint32_t){ crc32_gzip_refl(0, raw, bytes) },
			sizeof(uint32_t));
	if (valid) {
		secret->bytes = bytes;
		memcpy(secret->value, raw, bytes);
	}
	explicit_bzero(base64, sizeof(base64));
	explicit_bzero(raw, sizeof(raw));
	return valid;
}

int dhchap_parse_secret(struct dhchap_secret *secret, const char *text, struct error *error)
{
	const size_t hash_at = strlen(SECRET_PREFIX), value_at = hash_at + 2, length = strlen(text);

	if (length <= value_at || length - value_at - 1 > MAX_BASE64_BYTES ||
	    strncmp(text, SECRET_PREFIX, hash_at) != 0 || text[hash_at] < '0' ||
	    text[hash_at] >= '0' + DHCHAP_HASH_IDS || text[hash_at + 1] != ':' ||
	    text[length - 1] != ':')
		return fail(error, EINVAL,
			    "A DH-HMAC-CHAP key has the form DHHC-1:00:BASE64: with 00 to 03, as "
			    "'nvme gen-dhchap-key' prints it.");
	secret->hash = text[hash_at] - '0';
	if (!decode_value(secret, text + value_at, length - value_at - 1))
		return fail(
			error, EINVAL,
			"The DH-HMAC-CHAP key is damaged: its length or its checksum is wrong.");
	return 0;
}

int nvme_check_secret(const char *text, struct error *error)
{
	struct dhchap_secret secret;
	int rc = dhchap_parse_secret(&secret, text, error);

	explicit_bzero(&secret, sizeof(secret));
	return rc;
}

/* ---- Diffie-Hellman ---- */

/* floor(e * 2^bits), by the series of 1 / n!. */
static gcry_mpi_t scaled_e(unsigned bits)
{
	gcry_mpi_t sum = gcry_mpi_new(0), term = gcry_mpi_new(0), n = gcry_mpi_new(0);

	gcry_mpi_set_bit(term, bits + GUARD_BITS);
	while (gcry_mpi_get_nbits(term)) {
		gcry_mpi_add(sum, sum, term);
		gcry_mpi_add_ui(n, n, 1);
		gcry_mpi_div(term, NULL, term, n, 0);
	}
	gcry_mpi_rshift(sum, sum, GUARD_BITS);
	gcry_mpi_release(term);
	gcry_mpi_release(n);
	return sum;
}

/* p = 2^b - 2^(b - 64) + (floor(2^(b - 130) * e) + offset) * 2^64 - 1 */
static gcry_mpi_t prime_of(uint8_t group)
{
	unsigned bits = groups[group].bits;
	gcry_mpi_t prime = scaled_e(bits - 130);

	gcry_mpi_add_ui(prime, prime, groups[group].offset);
	gcry_mpi_mul_2exp(prime, prime, 64);
	gcry_mpi_sub_ui(prime, prime, 1);
	for (unsigned bit = bits - 64; bit < bits; bit++)
		gcry_mpi_set_bit(prime, bit);
	return prime;
}

/* 0, 1 and p - 1 would let anyone know the secret. */
static bool is_usable(gcry_mpi_t key, gcry_mpi_t prime)
{
	gcry_mpi_t rest = gcry_mpi_new(0);
	bool usable;

	gcry_mpi_sub(rest, prime, key);
	usable = gcry_mpi_cmp_ui(key, 1) > 0 && gcry_mpi_cmp_ui(rest, 1) > 0;
	gcry_mpi_release(rest);
	return usable;
}

/* The power is big-endian, and as wide as the prime. */
static void raise_to(gcry_mpi_t base, gcry_mpi_t exponent, gcry_mpi_t prime, uint8_t *power)
{
	size_t bytes = gcry_mpi_get_nbits(prime) / CHAR_BIT, used;
	gcry_mpi_t result = gcry_mpi_new(0);

	gcry_mpi_powm(result, base, exponent, prime);
	used = howmany(gcry_mpi_get_nbits(result), CHAR_BIT);
	memset(power, 0, bytes - used);
	gcry_mpi_print(GCRYMPI_FMT_USG, power + bytes - used, used, NULL, result);
	gcry_mpi_release(result);
}

bool dhchap_agree(struct dhchap_session *session, uint8_t group, const uint8_t *theirs,
		  size_t their_bytes, uint8_t *ours)
{
	gcry_mpi_t prime = prime_of(group), exponent = gcry_mpi_new(0), their_key = NULL;
	uint8_t shared[DHCHAP_MAX_GROUP_BYTES];

	session->has_key = !gcry_mpi_scan(&their_key, GCRYMPI_FMT_USG, theirs, their_bytes, NULL) &&
			   is_usable(their_key, prime);
	if (session->has_key) {
		gcry_mpi_randomize(exponent, EXPONENT_BITS, GCRY_STRONG_RANDOM);
		raise_to(GCRYMPI_CONST_TWO, exponent, prime, ours);
		raise_to(their_key, exponent, prime, shared);
		gcry_md_hash_buffer(algorithms[session->hash], session->key, shared,
				    dhchap_group_bytes(group));
		explicit_bzero(shared, sizeof(shared));
	}
	gcry_mpi_release(their_key);
	gcry_mpi_release(exponent);
	gcry_mpi_release(prime);
	return session->has_key;
}

/* ---- Responses ---- */

static gcry_buffer_t part(const void *data, size_t bytes)
{
	return (gcry_buffer_t){ .data = (void *)data, .len = bytes };
}

static gcry_buffer_t text_part(const char *text)
{
	return part(text, strlen(text));
}

/* The first part is the key. Returns the result as a part. */
static gcry_buffer_t hmac(uint8_t hash, const gcry_buffer_t *parts, int count, uint8_t *result)
{
	/*
	 * Only a lack of memory fails it, and then a response that anyone can guess is no way on.
	 */
	if (gcry_md_hash_buffers(algorithms[hash], GCRY_MD_FLAG_HMAC, result, parts, count))
		abort();
	return part(result, dhchap_hash_bytes(hash));
}

static gcry_buffer_t transform(const struct dhchap_secret *secret, const char *nqn, uint8_t *room)
{
	gcry_buffer_t parts[] = { part(secret->value, secret->bytes), text_part(nqn),
				  text_part("NVMe-over-Fabrics") };

	return secret->hash ? hmac(secret->hash, parts, ARRAY_SIZE(parts), room) : parts[0];
}

static gcry_buffer_t augment(const struct dhchap_session *session, const uint8_t *challenge,
			     uint8_t *room)
{
	size_t bytes = dhchap_hash_bytes(session->hash);
	gcry_buffer_t parts[] = { part(session->key, bytes), part(challenge, bytes) };

	return session->has_key ? hmac(session->hash, parts, ARRAY_SIZE(parts), room) : parts[1];
}

void dhchap_respond(const struct dhchap_session *session, const struct dhchap_secret *secret,
		    const struct dhchap_challenge *challenge, uint8_t *response)
{
	uint8_t key[DHCHAP_MAX_HASH_BYTES], augmented[DHCHAP_MAX_HASH_BYTES];
	const uint8_t zero = 0;
	gcry_buffer_t parts[] = {
		transform(secret, challenge->responder_nqn, key),
		augment(session, challenge->value, augmented),
		part(&challenge->sequence, sizeof(challenge->sequence)),
		part(&session->transaction, sizeof(session->transaction)),
		part(&zero, 1), /* no secure channel follows */
		text_part(challenge->role),
		text_part(challenge->responder_nqn),
		part(&zero, 1),
		text_part(challenge->challenger_nqn),
	};

	hmac(session->hash, parts, ARRAY_SIZE(parts), response);
	explicit_bzero(key, sizeof(key));
}
