class NVMeBackend:
    def __init__(self, base_path=None):
        raise AssertionError("the launcher has not replaced the storage tier")
