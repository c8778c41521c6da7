"""CPU time and peak memory of streaming JSON Lines prompts: python -m benchmarks.reading ROWS"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from extract.prompts.loading import stream_prompts


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "prompts.jsonl"
        with path.open("w") as file:
            for n in range(rows):
                text = f"Prompt {n}: " + "some words here " * 12
                row = {"id": f"r{n}", "dataset": f"d{n % 18}", "category": f"c{n % 5}", "label": n % 2, "text": text}
                print(json.dumps(row), file=file)
        start = time.process_time()
        read = sum(map(len, stream_prompts(path)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{read:,} rows: {time.process_time() - start:.1f} CPU seconds, {peak:.0f} MB at the peak")


if __name__ == "__main__":
    main(int(sys.argv[1]))
