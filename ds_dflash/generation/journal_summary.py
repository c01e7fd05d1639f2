"""A finished journal, in words."""

from ds_dflash.generation.journal import Journal, Summary


def describe(summary: Summary, journal: Journal) -> str:
    """What was written, and everything that the user might not expect in it."""
    counts = summary.counts
    tokens = "" if counts["without_ids"] else f", {counts['tokens']:,} tokens"
    lines = [
        f"Wrote {journal.out}: {counts['conversations']:,} conversations, {counts['responses']:,} responses{tokens}."
    ]
    remarks = {
        "cut": "Responses cut at generate.max_new_tokens or generate.context_tokens",
        "without_ids": "Responses without exact token ids, whose text will be tokenised again",
        "tool_results": "Tool results dropped with the calls that they answered",
        "ended_early": "Conversations ended before their last turn",
        "skipped": "Rows skipped",
    }
    lines += [f"{remark}: {counts[name]:,}" for name, remark in remarks.items() if counts[name]]
    lines += [f"  {example}" for example in summary.examples]
    if counts["ended_early"] + counts["skipped"] > len(summary.examples):
        lines.append(f"  All are listed in {journal.problems}")
    if counts["failed"]:
        lines.append(
            f"The endpoint failed {counts['failed']:,} of these. The same command asks for them again."
        )
    if summary.replaced:
        lines.append(f"The earlier output is now {summary.replaced}")
    return "\n".join(lines)
