"""Reading the file that SIMGPU_LOG names."""


class CallLog:
    """Each line has a call's name and the device that was current."""

    def __init__(self, path):
        self.path = path
        self.clear()

    def clear(self):
        self.path.write_text("")

    def add(self, name):
        """Puts an event of the test's own in order with the calls."""
        with self.path.open("a") as file:
            print(name, 0, file=file)

    def calls(self, *names):
        return [name for name, _ in self._lines() if name in names]

    def devices(self, *names):
        return [int(device) for name, device in self._lines() if name in names]

    def _lines(self):
        return [line.split() for line in self.path.read_text().splitlines()]
