"""The program inside each worker process. The pool hands it to workers as data, and never imports it."""
