"""One host of a benchmark: trains each config in a JSON list, and prints what it measured."""

import json
import sys
import tempfile

import psutil

import jaxsgd


def main() -> None:
    configs, coordinator, hosts, own = sys.argv[1:]
    jaxsgd.connect(coordinator, int(hosts), int(own))
    results = []
    for config in json.loads(configs):
        before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        with tempfile.TemporaryDirectory() as workdir:
            rows = jaxsgd.train({"workers": int(hosts), **config}, workdir).metrics
        after = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        results.append({"rows": rows, "interface_bytes": after - before})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
