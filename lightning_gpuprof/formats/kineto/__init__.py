"""The traces of torch.profiler, which records with the Kineto library.

`reader.read_kineto` is the way in for a file, whose events `chrome_json` decodes. `event_names` says what kind of span
an event is, and `messages` what a collective moves. A live step is recorded with Kineto too, so `capture` shares those
two.
"""
