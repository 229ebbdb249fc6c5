"""The one engine under every attack. Images and attack states stay on the device.

`engine` shares the work between processes and workers. On each device, a `worker` takes runs from
the `scheduler`, advances them with the compiled `attack_step`, and passes them to `verification`.
"""
