def check_bundle_folder(*a):
    pass


def write_bundles(*a):
    pass
