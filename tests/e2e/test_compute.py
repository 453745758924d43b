"""The compute test, through `accept`."""


def test_faulty_gpus_are_named_and_replaced_after_a_burn(account):
    account.fault("slow-gpu@0", "slow-hbm@1", "silent-corruption@2")
    run = account.accept(3, "--burn", "1m", "--replace", 3)
    assert (run.code, run.nodes("good")) == (0, ["node-3", "node-4", "node-5"])
    gone = run.json["nodes"][:3]
    causes = [node["replaced_for"] for node in gone]
    assert causes == [["gpu-slow"], ["gpu-slow"], ["gpu-wrong-results"]]
    page = (run.folder / "report.html").read_text()
    for node in gone:
        (gpu,) = (gpu for gpu in node["compute"] if gpu["status"] != "ok")
        assert gpu["load_seconds"] == 60
        assert f"GPU {gpu['index']} ({gpu['uuid']})" in page
