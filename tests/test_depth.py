from ds_dflash.depth import DEPTH_EDGES, depth_ranges


def test_a_range_begins_at_its_edge_and_the_last_has_no_end():
    depths = [0, 511, 512, 1023, 1024, 7000, 2**20, 2**30]
    assert [DEPTH_EDGES[index] for index in depth_ranges(depths)] == [0, 0, 512, 512, 1024, 4096, 2**20, 2**20]
