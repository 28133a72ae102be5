"""Small files, written by their steps."""


def step(type, src="i0", dst="i0", cnt=1, after=(-1, -1), hasdep=0):
    return (
        f'type="{type}" srcbuf="{src[0]}" srcoff="{src[1:]}" dstbuf="{dst[0]}" dstoff="{dst[1:]}" '
        f'cnt="{cnt}" depid="{after[0]}" deps="{after[1]}" hasdep="{hasdep}"'
    )


def nop(after=(-1, -1), hasdep=0):
    return step("nop", "i-1", "o-1", 0, after, hasdep)


def block(*steps, send=-1, recv=-1, chan=0):
    return f'send="{send}" recv="{recv}" chan="{chan}"', steps


def algo(*gpus, chunks=1, scratch=0, sizes=None, **attributes):
    sizes = sizes or (chunks, chunks)
    facts = {"name": "mine", "proto": "Simple", "nchannels": 1, "nchunksperloop": chunks}
    facts |= {"ngpus": len(gpus), "coll": "allreduce", "inplace": 1} | attributes
    lines = ["<algo " + " ".join(f'{k}="{v}"' for k, v in facts.items() if v is not None) + ">"]
    for rank, blocks in enumerate(gpus):
        buffers = f'i_chunks="{sizes[0]}" o_chunks="{sizes[1]}" s_chunks="{scratch}"'
        lines.append(f'  <gpu id="{rank}" {buffers}>')
        for id, (peers, steps) in enumerate(blocks):
            lines.append(f'    <tb id="{id}" {peers}>')
            lines += [f'      <step s="{s}" {text}/>' for s, text in enumerate(steps)]
            lines.append("    </tb>")
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>\n"])


def there_and_back(*first, cnt=1, **attributes):
    """An all-reduce in place. Rank 1 adds and answers, and `first` are rank 0's blocks."""
    first = first or [block(step("s", cnt=cnt), step("r", cnt=cnt), send=1, recv=1)]
    return algo(first, [block(step("rrcs", cnt=cnt), send=0, recv=0)], chunks=cnt, **attributes)


def long_step(cnt):
    return there_and_back(
        block(step("s", cnt=cnt), send=1), block(step("r", cnt=cnt), recv=1), cnt=cnt
    )


def exchange(cnt, **attributes):
    """Both ranks send everything before they receive anything."""
    steps = step("s", cnt=cnt), step("rrc", cnt=cnt)
    return algo(
        *([block(*steps, send=peer, recv=peer)] for peer in (1, 0)), chunks=cnt, **attributes
    )


def one_by_one(messages, **attributes):
    steps = [step(type, f"i{k}", f"i{k}") for type in ("s", "rrc") for k in range(messages)]
    blocks = ([block(*steps, send=peer, recv=peer)] for peer in (1, 0))
    return algo(*blocks, chunks=messages, **attributes)


def through_the_wrong_chunk():
    """An all-gather that parks a peer's input in the output chunk that is for its own."""

    def rank(own, peer):
        steps = step("s"), step("r", dst=f"o{own}"), step("cpy", f"o{own}", f"o{peer}")
        return [block(*steps, step("cpy", "i0", f"o{own}"), send=peer, recv=peer)]

    return algo(rank(0, 1), rank(1, 0), chunks=2, coll="allgather", inplace=0)
