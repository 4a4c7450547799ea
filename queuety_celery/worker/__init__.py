"""What runs inside a worker: slots that call handlers, and the threads that look after them."""
