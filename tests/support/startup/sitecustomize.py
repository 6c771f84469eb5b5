import atexit
import gc

gc.set_threshold(200_000, 20, 100)
atexit.register(gc.freeze)  # else the end of each process walks all of torch's objects several times
