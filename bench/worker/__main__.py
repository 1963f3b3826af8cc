import gc

gc.disable()  # imports create no garbage

from bench.worker.server import main  # noqa: E402

gc.enable()
if __name__ == "__main__":  # tinygrad's compile workers import this module too
    main()
