@echo off
rem What test.sh does, on Windows. It takes the same arguments.
setlocal
if not defined PYTHON (python -c "pass" >nul 2>&1 && set "PYTHON=python" || set "PYTHON=py")
"%PYTHON%" "%~dp0launcher.py" test %*
