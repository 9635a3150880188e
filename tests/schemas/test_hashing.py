from shardmill.schemas.hashing import mix


def test_mix_gives_the_published_splitmix64_values():
    states = [0, 0x9E3779B97F4A7C15]
    assert mix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
