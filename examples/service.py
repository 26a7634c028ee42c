"""An asyncio service on a Unix socket: a line of JSON in, a line of JSON out. A client that hangs up cancels its job.

A source can include any file that the service can read, so the socket lies in a private folder.
"""

import asyncio
import base64
import functools
import json
import tempfile

import nvrtcpool


async def compile_request(pool: nvrtcpool.BasePool, line: bytes) -> dict[str, str]:
    try:
        request = json.loads(line)
        binary = await pool.acompile(request["source"], arch=request["arch"])
    except (nvrtcpool.CompileError, ValueError, LookupError, TypeError) as error:
        return {"error": type(error).__name__, "message": str(error)}
    return {"cubin": base64.b64encode(binary.cubin or b"").decode(), "log": binary.log}


async def serve(pool: nvrtcpool.BasePool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    compiling = asyncio.ensure_future(compile_request(pool, await reader.readline()))
    hanging_up = asyncio.ensure_future(reader.read(1))
    try:
        await asyncio.wait([compiling, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if compiling.done():
            writer.write(json.dumps(compiling.result()).encode() + b"\n")
    finally:
        compiling.cancel()
        hanging_up.cancel()
        writer.close()


async def ask(path: str, source: str) -> dict[str, str]:
    reader, writer = await asyncio.open_unix_connection(path)
    writer.write(json.dumps({"source": source, "arch": "sm_90"}).encode() + b"\n")
    try:
        answer: dict[str, str] = json.loads(await reader.read())
        return answer
    finally:
        writer.close()


async def main() -> None:
    sources = {
        "a good kernel": 'extern "C" __global__ void k(int *o) { *o = 1; }',
        "a crash": 'extern "C" __global__ void k(int *o) { asm volatile("st.param.u32 [%0], 1;" :: "l"(o)); }',
        "a hang": "template<int N> struct S { S<N-1> a, b; }; template<> struct S<0> {};"
        "__global__ void k() { S<50> s; }",
    }
    with nvrtcpool.Pool(timeout=2) as pool, tempfile.TemporaryDirectory() as folder:
        async with await asyncio.start_unix_server(functools.partial(serve, pool), f"{folder}/socket", limit=1 << 24):
            answers = await asyncio.gather(*(ask(f"{folder}/socket", source) for source in sources.values()))
    for name, answer in zip(sources, answers, strict=True):
        print(f"{name}: {answer.get('error', 'compiled')}")


if __name__ == "__main__":
    asyncio.run(main())
