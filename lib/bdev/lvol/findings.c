/* What opening or checking a store finds wrong with it. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "store.h"

void findings_add(struct findings *findings, bool is_error, const char *format, ...)
{
	uint64_t earlier = findings->errors + findings->warnings;
	struct error text;
	va_list args;

	findings->errors += is_error;
	findings->warnings += !is_error;
	if (earlier >= MOST_FINDINGS)
		return;
	va_start(args, format);
	vsnprintf(text.text, sizeof(text.text), format, args);
	va_end(args);
	findings->list[earlier] = (struct finding){ is_error, xstrdup(text.text) };
}

void findings_add_superblocks(struct findings *findings, unsigned stale)
{
	if (stale)
		findings_add(findings, false,
			     "The superblock at byte %" PRIu64
			     " is damaged or out of date. Its other copy is good.",
			     format_superblock_offset(stale != BIT(0)));
}

void findings_add_withheld(struct findings *findings, const struct lvol_store *store)
{
	const struct lvol *volume;

	TAILQ_FOREACH(volume, &store->volumes, link)
		if (volume->layer->over_lost)
			findings_add(findings, true, "'%s' is withheld. %s",
				     volume->layer->entry.name, volume_withholding(volume));
}

void findings_free(struct findings *findings)
{
	for (unsigned i = 0; i < MOST_FINDINGS; i++)
		free(findings->list[i].text);
}
