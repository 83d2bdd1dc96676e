"""The numbers of docs/stream.md, for every front end and backend in Python. csrc/stream has them for C++."""

TOKEN_LANE, BLOCK_LANE, SPOT_LANE, SEED_LANE, COIN_LANE = range(5)
LOG = (1549082275, 774511063, 516805324, 387188613, 282895010, 403708834, 0, 0, 831767072)
EXP = (1073741824, 744266012, 257869054, 59934847, 9654007, 2017903)
UNITS_PER_NAT = 24204406.0
NATS_PER_UNIT = float.fromhex("0x1.62e43p-25")
GREEDY_BELOW = float.fromhex("0x1.4f8b58p-17")  # f32(1e-5)
MAX_GAP = 48 << 24
LIMIT = 1 << 62
